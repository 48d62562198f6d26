package cuda

import (
	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

var fp4Format = format{describeFP4, fp4TakesKInOrder, fp4SuitsTMA, fp4Tensors, fp4ExpertStrides, fp4Placeholder, dequantizeFP4}

func describeFP4(t *task) (described weights, fast bool) {
	w := &t.W
	described = weights{
		wFormat: w.Format, wLayout: codeLayout(w), wScaleLayout: scaleLayout(w),
		mmaType: t.valueType(), groupBlocks: 1,
	}
	described.scaleUnit, described.scaleWindows = fp4ScaleUnit(t)
	switch {
	case t.stack != nil && w.ScalesShuffled && (w.Rows%quant.ScaleTileRows != 0 || !w.Scales.Contiguous()):
		return described, false // an expert's scales cannot be found by moving their start
	case w.Shuffled:
		return described, described.wLayout == shuffled && address(w.Data.Data)%16 == 0
	default:
		return described, rowsAligned(&w.Data, 16)
	}
}

func fp4ScaleUnit(t *task) (unit int, windows bool) {
	w, scales := &t.W, &t.W.Scales
	if w.ScalesShuffled {
		if scales.Contiguous() && address(scales.Data)%16 == 0 {
			return 16, false
		}
		return 1, false
	}
	for unit := 16; unit >= 4; unit /= 2 {
		if rowsAligned(scales, unit) && w.Blocks()%unit == 0 && t.strides.wScales%unit == 0 {
			return unit, false
		}
	}
	shape := plan.Problem{K: w.K, Format: w.Format}
	if shape.HasScaleWindows() && rowsAligned(scales, 32/w.Block()) && (int(address(scales.Data))|t.strides.wScales)%4 == 0 {
		return 4, true
	}
	return 1, false
}

// fp4TakesKInOrder leaves out gate and up rows, which share their place in a stage with another warp's; the decoder of
// MXFP4 to fp16; experts, where it gained nothing; and rows of scales that no layout offers to a tensor map.
func fp4TakesKInOrder(t *task, described weights) bool {
	traits := t.W.Format.Traits()
	return !t.Gate.Paired() && t.stack == nil && (traits.Scales != quant.E8M0Scales || described.mmaType != quant.F16) &&
		(traits.ShufflesScales || t.W.Blocks()%16 == 0)
}

func fp4SuitsTMA(w quant.Operand, described weights) bool {
	return (w.Shuffled || suitsTMA(&w.Data)) && described.scaleUnit == 16 && (w.ScalesShuffled || suitsTMA(&w.Scales))
}

func fp4Tensors(w quant.Operand, rows int) (codes, scales, zeros gpu.Tensor) {
	codes, scales = boxed(&w.Data, rows, plan.Span/2), boxed(&w.Scales, rows, 16)
	if w.Shuffled { // 16 rows lie together, in lines of 128 bytes
		codes.RowBytes, codes.BoxBytes, codes.Swizzled = 128, 128, true
		codes.Axes[0] = gpu.Axis{Size: w.K / 16, StrideBytes: 128, Box: plan.Span / 16}
		codes.Axes[1] = gpu.Axis{Size: w.Rows / 16, StrideBytes: 8 * w.K, Box: rows / 16}
	}
	if w.ScalesShuffled {
		scales.RowBytes, scales.BoxBytes = 32*quant.RoundUp(w.Blocks(), quant.ScaleTileCols), 32*quant.ScaleTileCols
		scales.Axes[0] = gpu.Axis{Size: quant.CeilDiv(w.Rows, 32), StrideBytes: scales.RowBytes, Box: rows / 32}
	}
	return codes, scales, zeros
}

func fp4ExpertStrides(s *quant.Stack) (codes, scales, zeros int) {
	codes, scales = s.All.Data.RowStride, s.All.Scales.RowStride
	if s.All.Shuffled {
		codes = s.K / 2
	}
	if s.All.ScalesShuffled {
		scales = quant.RoundUp(s.All.Blocks(), quant.ScaleTileCols)
	}
	return s.N * codes, s.N * scales, 0
}

func fp4Placeholder(l *Layer, rows, k int) quant.Operand {
	o := quant.Operand{Format: l.Format, Rows: rows, K: k, Shuffled: l.Shuffled}
	o.Data, o.Scales = placeholderMatrix(quant.U8, rows, k/2), placeholderMatrix(quant.U8, rows, o.Blocks())
	o.ScalesShuffled = l.Shuffled && l.Format.Traits().ShufflesScales
	return o
}

type dequantizeVariant struct {
	format                  quant.Format
	codeLayout, scaleLayout layout
	words                   bool
	outAccess               access
}

type dequantizeParams struct {
	source operand
	out    matrix
	global uintptr
}

var dequantizeKernel = &family[dequantizeVariant, dequantizeParams]{file: "quantize/dequantize"}

func dequantizeFP4(host backend.Host, job *quant.Dequantize) error {
	source := &job.Source
	variant := dequantizeVariant{
		source.Format, codeLayout(source), scaleLayout(source), hasWords(source), floatAccess(&job.Out),
	}
	params := dequantizeParams{operandOf(source), matrixOf(&job.Out), address(job.Global.Data)}
	return run(host, dequantizeKernel, variant, looping(job.Out.Rows*quant.CeilDiv(job.Out.Cols, 8)), &params)
}
