package cuda

import (
	"cmp"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

var awqFormat = format{describeAWQ, awqTakesKInOrder, awqSuitsTMA, awqTensors, awqExpertStrides, awqPlaceholder, dequantizeAWQ}

func describeAWQ(t *task) (described weights, fast bool) {
	w := &t.W
	described = weights{wFormat: w.Format, mmaType: t.valueType(), scaleUnit: 16, groupBlocks: 1}
	described.splitScales = w.Scales.DType != described.mmaType
	if w.Group%plan.Span == 0 {
		described.groupBlocks = 4
	}
	return described, w.Group%32 == 0 && w.Rows%32 == 0 && (!described.splitScales || w.Scales.DType == quant.F16) &&
		!(t.Gate.Paired() && t.Gate.Pairing == quant.Runs16) &&
		rowsAligned(&w.Data, 16) && rowsAligned(&w.Scales, 16) && rowsAligned(&w.Zeros, 16)
}

func awqTakesKInOrder(_ *task, described weights) bool { return described.groupBlocks == 4 }

func awqSuitsTMA(w quant.Operand, described weights) bool {
	return described.groupBlocks == 4 && suitsTMA(&w.Data) && suitsTMA(&w.Scales) && suitsTMA(&w.Zeros)
}

func awqTensors(w quant.Operand, rows int) (codes, scales, zeros gpu.Tensor) {
	codes = boxed(&w.Data, plan.Span, rows/2)
	codes.Swizzled = true
	return codes, boxed(&w.Scales, 1, 2*rows), boxed(&w.Zeros, 1, rows/2)
}

func awqExpertStrides(s *quant.Stack) (codes, scales, zeros int) {
	groups := s.K / s.All.Group
	return s.K * rowStrideBytes(&s.All.Data), groups * rowStrideBytes(&s.All.Scales), groups * rowStrideBytes(&s.All.Zeros)
}

func awqPlaceholder(l *Layer, rows, k int) quant.Operand {
	o := quant.Operand{Format: l.Format, Rows: rows, K: k, Group: l.Group}
	o.Data = placeholderMatrix(quant.I32, k, rows/quant.AWQColumns)
	o.Zeros = placeholderMatrix(quant.I32, o.Blocks(), rows/quant.AWQColumns)
	o.Scales = placeholderMatrix(cmp.Or(l.ScaleType, l.DType), o.Blocks(), rows)
	return o
}

type quantizeAWQVariant struct{ scaleType quant.DType }

type quantizeAWQParams struct {
	w                    matrix
	codes, scales, zeros uintptr
	rows, group, groups  int
}

type dequantizeAWQVariant struct {
	scaleAccess access
	depth       int
}

type dequantizeAWQParams struct {
	source operand
	out    uintptr
}

var (
	quantizeAWQKernel   = &family[quantizeAWQVariant, quantizeAWQParams]{file: "quantize/quantize_awq"}
	dequantizeAWQKernel = &family[dequantizeAWQVariant, dequantizeAWQParams]{file: "quantize/dequantize_awq"}
)

// QuantizeAWQ implements backend.Backend.
func (Backend) QuantizeAWQ(host backend.Host, job *quant.QuantizeAWQ) error {
	params := quantizeAWQParams{
		matrixOf(&job.W), address(job.Codes.Data), address(job.Scales.Data), address(job.Zeros.Data),
		job.W.Rows, job.Group, job.Scales.Rows,
	}
	return run(host, quantizeAWQKernel, quantizeAWQVariant{job.Scales.DType}, looping(params.rows*params.groups), &params)
}

func dequantizeAWQ(host backend.Host, job *quant.Dequantize) error {
	source := &job.Source
	variant := dequantizeAWQVariant{floatAccess(&source.Scales), min(source.Group&-source.Group, 4)}
	params := dequantizeAWQParams{operandOf(source), address(job.Out.Data)}
	words := source.K * source.Rows / quant.AWQColumns
	return run(host, dequantizeAWQKernel, variant, threadEach(words/variant.depth), &params)
}
