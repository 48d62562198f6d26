package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// BatchedProduct is Out[b] = X[b] @ W[b]^T in MXFP4, with nothing shuffled.
type BatchedProduct struct {
	// Names lists what the caller calls X, XScale, W, WScale and Out, as in a Product.
	Names string
	// X is [B, M, K/2], or with the flag QuantizeX floats [B, M, K] that have no XScale.
	X, XScale, W, WScale Tensor
	Flags                Flags
	RowsFirst            bool // Out is [M, B, N], not [B, M, N]
	Out                  Tensor
}

// BatchedGemm computes a BatchedProduct. No tensor is copied, whatever its strides.
func BatchedGemm(host backend.Host, p *BatchedProduct) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, xScale, w, wScale := &p.X, &p.XScale, &p.W, &p.WScale
	c.inputsOf(p.Names, 0, x, xScale, w, wScale)
	out := c.resultOf(p.Names, 4, &p.Out)

	var left operand
	if p.Flags&QuantizeX != 0 {
		x.needRank(floats, 3, "[B, M, K]")
		left = dense(x, floats)
	} else {
		left = batchOf(x, xScale, "[B, M, K/2]")
	}
	right := batchOf(w, wScale, "[B, N, K/2]")
	needSameK(&left, &right)
	batches, m, n := x.Shape[0], x.Shape[1], w.Shape[1]
	w.needShape(x, []int{batches, n}, w.cols())
	outer, inner, batchAxis := batches, m, 0
	if p.RowsFirst {
		outer, inner, batchAxis = m, batches, 1
	}
	if out.present() {
		out.needType(floats)
		out.needShape(x, []int{outer, inner}, n)
	}
	if !c.ready() || out.empty() {
		return nil
	}

	job, strides := &c.gemm, &c.gemm.BatchStrides
	job.Alpha, job.Batches, job.QuantizeX = 1, batches, left.format == quant.Dense && left.k > 0
	job.X = quant.Operand{Format: left.format, Rows: m, K: left.k}
	job.W = quant.Operand{Format: right.format, Rows: n, K: right.k}
	job.X.Data, strides.X = x.firstAlong(0)
	job.X.Scales, strides.XScales = left.scales.firstAlong(0)
	job.W.Data, strides.W = w.firstAlong(0)
	job.W.Scales, strides.WScales = wScale.firstAlong(0)
	job.Out, strides.Out = out.firstAlong(batchAxis)
	return c.backend.Gemm(host, job)
}

func batchOf(q, scale *Tensor, axes string) operand {
	q.needRank(codes, 3, axes)
	o := fp4(q, 0)
	o.scales = scale
	scale.needType(mxScales)
	scale.needShape(q, q.leading(), quant.CeilDiv(o.k, quant.MXBlock))
	return o
}

// firstAlong views the first matrix of a tensor of three axes, and returns the stride to the next. The matrix's Data
// reaches over all of them.
func (t *Tensor) firstAlong(axis int) (m quant.Matrix, stride int) {
	if !t.present() {
		return m, 0
	}
	rows := 1 - axis
	first := Tensor{
		Data: t.Data, DType: t.DType,
		Shape: []int{t.Shape[rows], t.Shape[2]}, Strides: []int{t.Strides[rows], t.Strides[2]},
	}
	first.asMatrix(&m)
	if m.Data = t.bytes(); t.Shape[axis] > 1 && !t.empty() {
		stride = t.Strides[axis]
	}
	return m, stride
}
