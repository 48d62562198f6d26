package kernels

import (
	"slices"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// ShuffleWeightArgs are those of ShuffleWeight.
type ShuffleWeightArgs struct {
	X       Tensor
	Layout  int // the rows of a group
	Inverse bool
	Out     Tensor
}

// ShuffleWeight interleaves the 16-byte pieces of every group of rows of x, or undoes that.
func ShuffleWeight(host backend.Host, a *ShuffleWeightArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, out, groupRows := c.input("x", &a.X), c.result("result", &a.Out), a.Layout
	if x.required(); len(x.Shape) < 2 {
		x.refuseShape("at least two dimensions")
	}
	if groupRows < 1 {
		refuse("layout starts with %d, expected a positive number of rows", groupRows)
	}
	rowAxis, bytes := len(x.Shape)-2, x.DType.Bytes
	x.needMultiple(rowAxis, groupRows, "the number of rows")
	x.needMultiple(-1, quant.PieceBytes/bytes, "the length of a row")
	if out.present() {
		out.needResult([]*DType{out.DType}, x.rows(), x.cols())
		if out.needShape(x, x.leading(), x.cols()); out.DType.Bytes != bytes {
			out.needType([]*DType{x.DType})
		}
	}
	if !c.ready() || x.empty() {
		return nil
	}

	plain, shuffled := x, out
	if a.Inverse {
		// The shuffled layout is defined on the flat index, which strides cannot follow.
		if plain, shuffled = out, x; !x.contiguousFrom(rowAxis) {
			packed := c.gather(x)
			shuffled = &packed
		}
	}
	rowBytes, piece := x.cols()*bytes, quant.PieceBytes
	rowStride, colStride := plain.Strides[rowAxis]*bytes, plain.Strides[rowAxis+1]*bytes
	axes := append(pairedAxes(shuffled, plain)[:rowAxis],
		axis(x.Shape[rowAxis]/groupRows, groupRows*rowBytes, groupRows*rowStride),
		axis(rowBytes/piece, groupRows*piece, piece/bytes*colStride),
		axis(groupRows, piece, rowStride),
		axis(piece/bytes, bytes, colStride))
	if !a.Inverse {
		c.move(shuffled.bytes(), plain.bytes(), axes, bytes)
		return nil
	}
	for i, forward := range axes {
		axes[i] = axis(forward.Count, forward.SrcStrideBytes, forward.DstStrideBytes)
	}
	c.move(plain.bytes(), shuffled.bytes(), axes, bytes)
	return nil
}

// ShuffleScalesArgs are those of ShuffleScales.
type ShuffleScalesArgs struct {
	Names      string // what the caller calls Scale
	Scale, Out Tensor
}

// ShuffleScales is e8m0_shuffle.
func ShuffleScales(host backend.Host, a *ShuffleScalesArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	scale, out := c.input(a.Names, &a.Scale), c.result("result", &a.Out)
	scale.needRank(mxScales, 2, "[rows, blocks]")
	out.needPaddedScales(scale.Shape[0], scale.Shape[1])
	if !c.ready() || scale.empty() {
		return nil
	}
	return c.backend.ShuffleScales(host, &quant.ShuffleScales{Plain: c.view(scale), Shuffled: c.view(out)})
}

// UnshuffleScalesArgs are those of UnshuffleScales.
type UnshuffleScalesArgs struct {
	Scale      Tensor
	Rows, Cols int
	Out        Tensor
}

// UnshuffleScales undoes ShuffleScales for plain scales of the given shape.
func UnshuffleScales(host backend.Host, a *UnshuffleScalesArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	scale, out, rows, cols := c.input("scale", &a.Scale), c.result("result", &a.Out), a.Rows, a.Cols
	if min(rows, cols) < 0 || max(rows, cols) >= sizeLimit {
		refuse("rows and cols are %d and %d, expected each from 0 to below 2^31", rows, cols)
	}
	scale.needShuffledScales(rows, cols)
	out.needResult(mxScales, rows, cols)
	if !c.ready() || out.empty() {
		return nil
	}
	job := quant.ShuffleScales{Plain: c.view(out), Shuffled: c.view(scale), Inverse: true}
	return c.backend.ShuffleScales(host, &job)
}

func (t *Tensor) needPaddedScales(rows, blocks int) {
	t.needResult(mxScales, quant.RoundUp(rows, quant.ScalePadRows), quant.RoundUp(blocks, quant.ScaleTileCols))
}

func axis(count, dstStrideBytes, srcStrideBytes int) quant.Axis {
	return quant.Axis{Count: count, DstStrideBytes: dstStrideBytes, SrcStrideBytes: srcStrideBytes}
}

// pairedAxes walks two tensors of one shape and type together.
func pairedAxes(dst, src *Tensor) []quant.Axis {
	axes := make([]quant.Axis, len(src.Shape))
	for i, size := range src.Shape {
		axes[i] = axis(size, dst.Strides[i]*dst.DType.Bytes, src.Strides[i]*src.DType.Bytes)
	}
	return axes
}

func (c *call) assign(dst, src *Tensor) {
	c.move(dst.bytes(), src.bytes(), pairedAxes(dst, src), src.DType.Bytes)
}

// move copies elements with the fewest axes and the longest runs that walk the same bytes.
func (c *call) move(dst, src []byte, axes []quant.Axis, runBytes int) {
	var merged []quant.Axis // innermost first
	for _, a := range slices.Backward(axes) {
		last := len(merged) - 1
		switch {
		case a.Count == 1:
		case last < 0 && a == axis(a.Count, runBytes, runBytes):
			runBytes *= a.Count
		case last >= 0 && a == axis(a.Count,
			merged[last].Count*merged[last].DstStrideBytes, merged[last].Count*merged[last].SrcStrideBytes):
			merged[last].Count *= a.Count
		default:
			merged = append(merged, a)
		}
	}
	slices.Reverse(merged)
	c.copyRuns(dst, src, merged, runBytes)
}

func (c *call) copyRuns(dst, src []byte, axes []quant.Axis, runBytes int) {
	if len(axes) <= quant.MaxAxes {
		must(c.backend.Copy(c.host, &quant.Copy{Dst: dst, Src: src, Axes: axes, RunBytes: runBytes}))
		return
	}
	for i := range axes[0].Count {
		c.copyRuns(dst[i*axes[0].DstStrideBytes:], src[i*axes[0].SrcStrideBytes:], axes[1:], runBytes)
	}
}
