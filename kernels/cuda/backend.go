// Package cuda is the CUDA back end: the kernels' sources, their launchers and the GEMM's planner.
package cuda

import "aiter_go/kernels/backend"

// Backend runs operators on the host's CUDA device and stream. It never synchronises.
type Backend struct{}

var _ backend.Backend = Backend{}
