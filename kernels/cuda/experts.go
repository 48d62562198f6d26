package cuda

import (
	"errors"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Experts implements backend.Backend.
func (Backend) Experts(backend.Host, *quant.Experts) error {
	return errors.New("experts do not run on CUDA yet")
}

// GroupedGemm implements backend.Backend.
func (Backend) GroupedGemm(backend.Host, *quant.GroupedGemm) error {
	return errors.New("grouped products do not run on CUDA yet")
}

func refuseEpilogue(job *quant.Gemm) error {
	if job.Gate.Activation != quant.NoActivation || job.Global.Cols > 1 {
		return errors.New("activations and several global scales do not run on CUDA yet")
	}
	return nil
}
