package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// GemvArgs are those of GemvNVFP4.
type GemvArgs struct{ A, B, Sfa, Sfb, Out Tensor }

// GemvNVFP4 computes out[m, 0, l] = a[m, :, l] . b[0, :, l] in NVFP4: a batch of products with one row of X.
func GemvNVFP4(host backend.Host, args *GemvArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	a, b, sfa, sfb := c.input("a", &args.A), c.input("b", &args.B), c.input("sfa", &args.Sfa), c.input("sfb", &args.Sfb)
	out := c.result("out", &args.Out)
	a.needRank(codes, 3, "[M, K/2, L]")
	b.needRank(codes, 3, "[R, K/2, L]")
	sfa.needRank(nvScales, 3, "[M, K/16, L]")
	sfb.needRank(nvScales, 3, "[R, K/16, L]")
	a.needMultiple(1, quant.NVBlock/2, "K/2")
	m, k, batches := a.Shape[0], a.needDerived(2*a.Shape[1], "K"), a.Shape[2]
	sfa.needShape(a, []int{m, k / quant.NVBlock}, batches)
	b.needBatch(a, 1, k/2)
	sfb.needBatch(a, 1, k/quant.NVBlock)
	if out.present() {
		out.needRank(floats, 3, "[M, 1, L]")
		out.needBatch(a, m, 1)
		out.Shape = append(c.outShape[:0], m, 1, batches)
	}
	if !c.ready() || out.empty() {
		return nil
	}

	job := &c.gemm
	job.X = quant.Operand{Format: quant.NVFP4, Rows: 1, K: k, Data: b.firstBatch(1), Scales: sfb.firstBatch(1)}
	job.W = quant.Operand{Format: quant.NVFP4, Rows: m, K: k, Data: a.firstBatch(m), Scales: sfa.firstBatch(m)}
	job.Out = quant.NewMatrix(out.bytes(), out.DType.stored(), 1, m)
	if m > 1 {
		job.Out.ColStride = out.Strides[0]
	}
	job.Alpha, job.Batches = 1, batches
	strides := &job.BatchStrides
	strides.X, strides.XScales, strides.Out = b.batchStride(), sfb.batchStride(), out.batchStride()
	strides.W, strides.WScales = a.batchStride(), sfa.batchStride()
	return c.backend.Gemm(host, job)
}

// needBatch asks for [rows or more, cols, L], with the L of a.
func (t *Tensor) needBatch(a *Tensor, rows, cols int) {
	if t.Shape[0] < rows || t.Shape[1] != cols || t.Shape[2] != a.Shape[2] {
		t.refuseShape("[%d or more, %d, %d] to match a of shape %v", rows, cols, a.Shape[2], shape(a.Shape))
	}
}

// firstBatch views t[:rows, :, 0]. Its Data reaches over every batch.
func (t *Tensor) firstBatch(rows int) quant.Matrix {
	m := quant.NewMatrix(t.bytes(), quant.U8, rows, t.Shape[1])
	if rows > 1 {
		m.RowStride = t.Strides[0]
	}
	if m.Cols > 1 {
		m.ColStride = t.Strides[1]
	}
	return m
}

func (t *Tensor) batchStride() int {
	if t.Shape[2] == 1 || t.empty() {
		return 0
	}
	return t.Strides[2]
}
