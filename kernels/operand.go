package kernels

import (
	"slices"

	"aiter_go/quant"
)

// Flags say how the operands of a product are laid out, and what to do with them.
type Flags int

// The values are shared with the Python package.
const (
	QuantizeX      Flags = 1 << iota // round a float x to MXFP4 first
	XScaleShuffled                   // as from ShuffleScales
	WShuffled                        // as from ShuffleWeight, in groups of 16 rows
	WScaleShuffled                   // has no effect on NVFP4, whose scales are always plain
	WGrouped                         // the shuffled w is viewed as [N/16, 8K]
	Accumulate                       // add the product to what out holds
	NVFP4                            // Dequantize: the scales are E4M3 also if their dtype is uint8
)

// operand is a checked quant.Operand whose memory is not yet looked at.
type operand struct {
	format                   quant.Format
	rows, k, group           int
	data, scales, zeros      *Tensor
	factors                  *Tensor // of the rows of E4M3 activations; nil for all else
	shuffled, scalesShuffled bool
	scalesPadded             bool
	valueType                quant.DType
}

// absent is never written.
var absent Tensor

func (c *call) operand(o *operand, into *quant.Operand) {
	into.Format, into.Rows, into.K, into.Group = o.format, o.rows, o.k, o.group
	into.Shuffled, into.ScalesShuffled, into.ValueType = o.shuffled, o.scalesShuffled, o.valueType
	c.viewIn(&into.Data, o.data)
	if c.viewIn(&into.Scales, o.scales); o.scalesPadded {
		into.Scales.Rows, into.Scales.Cols = o.rows, into.Blocks()
	}
	c.viewIn(&into.Zeros, o.zeros)
}

func dense(x *Tensor, dtypes []*DType) operand {
	x.needRows(dtypes)
	return operand{format: quant.Dense, rows: x.rows(), k: x.cols(), data: x, scales: &absent, zeros: &absent}
}

// fp4 checks codes [..., K/2].
func fp4(q *Tensor, flags Flags) operand {
	q.needRows(codes)
	rows, rowBytes := q.rows(), q.cols()
	switch {
	case flags&WGrouped != 0:
		q.needMultiple(-1, quant.WeightGroupRows*quant.PieceBytes, "a row of 16 shuffled rows (8K bytes)")
		rows, rowBytes = q.needDerived(rows*quant.WeightGroupRows, "N"), rowBytes/quant.WeightGroupRows
	case flags&WShuffled != 0 && (rows%quant.WeightGroupRows != 0 || rowBytes%quant.PieceBytes != 0):
		q.refuseShape("shuffled weights, whose dimensions are multiples of 16")
	}
	return operand{
		format: quant.MXFP4, rows: rows, k: q.needDerived(2*rowBytes, "K"),
		data: q, scales: &absent, zeros: &absent, shuffled: flags&(WShuffled|WGrouped) != 0,
	}
}

// scaledBy checks the scales of FP4 codes, whose dtype tells the format. Plain scales must fit exactly, which catches
// most shuffled ones that are passed by mistake.
func (o *operand) scaledBy(scale *Tensor, dtypes []*DType, shuffled bool) {
	scale.needRows(dtypes)
	o.scales = scale
	blocks := quant.CeilDiv(o.k, quant.MXBlock)
	if scale.DType == E4M3 || !slices.Contains(dtypes, E8M0) {
		o.data.needMultiple(-1, quant.NVBlock/2, "the last dimension of NVFP4 codes")
		o.format, blocks = quant.NVFP4, o.k/quant.NVBlock
	} else if o.scalesShuffled = shuffled; shuffled {
		scale.needShuffledScales(o.rows, blocks)
		return
	}
	if scale.isMatrix(o.rows, blocks) {
		return
	}
	if len(o.data.Shape) == 2 {
		scale.needShape(o.data, []int{o.rows}, blocks)
	}
	scale.needShape(o.data, o.data.leading(), blocks)
}

// scaledByPadded is scaledBy for aiter's W4A4 products. Their plain scales may be padded, as the fused quantizers pad
// them, and as scripts leave them that undo a shuffle.
func (o *operand) scaledByPadded(scale *Tensor, shuffled bool) {
	blocks := quant.CeilDiv(o.k, quant.MXBlock)
	scale.needType(mxScales)
	o.scalesPadded = !shuffled && len(scale.Shape) == 2 && scale.Shape[0] >= o.rows &&
		(scale.Shape[1] == blocks || scale.Shape[1] == quant.RoundUp(blocks, quant.ScaleTileCols))
	if o.scalesPadded {
		o.scales = scale
	} else {
		o.scaledBy(scale, mxScales, shuffled)
	}
}

// activations checks the floats that multiply these weights. Under 16-bit scales, they decide the type of the weights.
func (o *operand) activations(x *Tensor) operand {
	if o.format.Traits().Scales != quant.HalfScales {
		return dense(x, floats)
	}
	dtypes := halves
	if o.scales.DType == BF16 { // float16 could not hold every weight
		dtypes = halves[:1]
	}
	left := dense(x, dtypes)
	o.valueType = x.DType.stored()
	return left
}
