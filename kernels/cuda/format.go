package cuda

import (
	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// format is what the launchers know of a format of weights, beyond its quant.Traits. Its decoder is the file of its
// name in src/gemm/weights.
type format struct {
	// describe reports false if gemm.cu cannot read the weights.
	describe func(t *task) (described weights, fast bool)
	// takesKInOrder reports whether the decoder can: see activations/layout.cuh.
	takesKInOrder func(t *task, described weights) bool
	// suitsTMA reports whether tensor maps can describe them.
	suitsTMA func(w quant.Operand, described weights) bool
	// tensors have boxes of one span of `rows` rows, laid out as the decoder reads them.
	tensors func(w quant.Operand, rows int) (codes, scales, zeros gpu.Tensor)
	// expertStrides are the bytes from one expert's codes, scales and zero points to the next one's.
	expertStrides func(s *quant.Stack) (codes, scales, zeros int)
	// placeholder has the shapes of a layer's contiguous weights.
	placeholder func(l *Layer, rows, k int) quant.Operand
	dequantize  func(host backend.Host, job *quant.Dequantize) error
}

var formats = [...]*format{quant.MXFP4: &fp4Format, quant.NVFP4: &fp4Format, quant.AWQ: &awqFormat}

// weights says how gemm.cu copies and decodes W.
type weights struct {
	wFormat               quant.Format
	wLayout, wScaleLayout layout
	mmaType               quant.DType
	scaleUnit             int  // the bytes of scales that can be copied at once: 16, 8, 4 or 1
	scaleWindows          bool // see ScaleWindowTile
	groupBlocks           int  // see plan.Problem
	splitScales           bool // see formats/awq.cuh
}

// Dequantize implements backend.Backend.
func (Backend) Dequantize(host backend.Host, job *quant.Dequantize) error {
	return formats[job.Source.Format].dequantize(host, job)
}
