// Package cuda is the CUDA back end: the launchers of the kernels in src. Package plan chooses the GEMM's tilings.
package cuda

import "aiter_go/kernels/backend"

// Backend runs operators on the host's CUDA device and stream. It never synchronises.
type Backend struct{}

var _ backend.Backend = Backend{}
