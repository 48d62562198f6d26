package cuda

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

type roundBlocksVariant struct {
	format      quant.Format
	scaleType   quant.DType
	hasFeedback bool
}

type roundBlocksParams struct {
	w, importance, feedback, global, scales matrix
	levels, zeros, losses                   uintptr
	block, items                            int
}

var roundBlocksKernel = &family[roundBlocksVariant, roundBlocksParams]{file: "quantize/round_blocks"}

// RoundBlocks implements backend.Backend.
func (Backend) RoundBlocks(host backend.Host, job *quant.RoundBlocks) error {
	params := roundBlocksParams{
		matrixOf(&job.W), matrixOf(&job.Importance), matrixOf(&job.Feedback), matrixOf(&job.Global), matrixOf(&job.Scales),
		address(job.Levels.Data), address(job.Zeros.Data), address(job.Losses.Data),
		job.Block, job.Losses.Rows * job.Losses.Cols,
	}
	// GPTQ's calls have a few thousand items, which single warps spread over all SMs.
	launch := looping(params.items)
	if params.items < 1<<16 {
		launch = ctas(quant.CeilDiv(params.items, 32), 32)
	}
	return run(host, roundBlocksKernel, roundBlocksVariant{job.Format, job.Scales.DType, job.Feedback.Present()}, launch, &params)
}
