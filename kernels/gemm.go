package kernels

import (
	"slices"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

var precisions = []string{quant.Exact: "exact", quant.FP8: "fp8", quant.Int8: "int8"}

func precision(name string) quant.Precision {
	return quant.Precision(choose("precision", name, precisions))
}

// Product is Out = Alpha * GlobalScale * X @ W^T + Beta * Bias, with FP4 weights.
type Product struct {
	// Names lists what the caller calls X, XScale, W, WScale and Out, between spaces; "-" if it has no XScale.
	Names string
	// X is MXFP4 [..., K/2] if XScale is present, and floats [..., K] if not. Floats without the flag QuantizeX may
	// also meet NVFP4 weights.
	X, XScale, W, WScale Tensor
	Flags                Flags

	Alpha, Beta float64
	GlobalScale Tensor // optional: one float32, or [N]
	Bias        Tensor // optional: [N], [1, N], [M, N] or the result's shape. It is ignored when Beta is 0.
	Precision   string // one of precisions
	Out         Tensor // [..., N], or [M or more, N]; any strides
}

// Gemm computes a Product.
func Gemm(host backend.Host, p *Product) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, xScale := c.inputOf(p.Names, 0, &p.X), c.inputOf(p.Names, 1, &p.XScale)
	w, wScale := c.inputOf(p.Names, 2, &p.W), c.inputOf(p.Names, 3, &p.WScale)
	global, bias := c.input("global_scale", &p.GlobalScale), &absent
	if p.Beta != 0 {
		bias = c.input("bias", &p.Bias)
	}
	out := c.resultOf(p.Names, 4, &p.Out)

	var left operand
	if xScale.present() || p.Flags&XScaleShuffled != 0 || lacksScale(x, xScale, p.Flags) {
		left = fp4(x, 0)
		left.scaledByPadded(xScale, p.Flags&XScaleShuffled != 0)
	} else {
		left = dense(x, floats)
	}
	w.needRank(codes, 2, "[N, K/2]")
	right := fp4(w, p.Flags)
	needSameK(&left, &right)
	if left.format == quant.Dense && p.Flags&QuantizeX == 0 {
		right.scaledBy(wScale, anyScales, p.Flags&WScaleShuffled != 0)
	} else {
		right.scaledByPadded(wScale, p.Flags&WScaleShuffled != 0)
	}
	global.needRowGlobals(right.rows)
	if p.Flags&Accumulate != 0 && bias.present() {
		refuse("bias is given with beta = %g, expected none when adding into %v", p.Beta, out.name)
	}

	c.gemm.Precision = precision(p.Precision)
	c.gemm.QuantizeX = p.Flags&QuantizeX != 0 && left.format == quant.Dense && left.k > 0
	c.gemm.Alpha, c.gemm.Beta = float32(p.Alpha), float32(p.Beta)
	return c.multiply(&left, &right, global, bias, out, p.Flags&Accumulate != 0)
}

// GatedProduct is Out = Gate(Factor * GlobalScale * X @ W^T + Bias), with weights of any format.
type GatedProduct struct {
	Names string // what the caller calls X, Q, Scale and Zeros
	X     Tensor // floats [..., K]
	Weights
	Flags  Flags
	Factor float64
	Gate
	Precision string
	Out       Tensor
}

// GatedGemm computes a GatedProduct.
func GatedGemm(host backend.Host, p *GatedProduct) (err error) {
	c := begin(host)
	defer c.end(&err)
	x := c.inputOf(p.Names, 0, &p.X)
	q, scale, zeros := c.inputOf(p.Names, 1, &p.Q), c.inputOf(p.Names, 2, &p.Scale), c.inputOf(p.Names, 3, &p.Zeros)
	global, bias := c.input("global_scale", &p.GlobalScale), c.input("bias", &p.Bias)
	out := c.result("result", &p.Out)

	right := weights(q, scale, zeros, p.Flags, single)
	left := right.activations(x)
	needSameK(&left, &right)
	global.needRowGlobals(right.rows)
	c.gemm.Gate = p.Gate.over(q, right.rows, false)
	c.gemm.Alpha, c.gemm.Beta, c.gemm.Precision = float32(p.Factor), 1, precision(p.Precision)
	return c.multiply(&left, &right, global, bias, out, false)
}

// lacksScale reports a packed x in a call that could have given its scales: then they are at fault, not its dtype.
func lacksScale(x, scale *Tensor, flags Flags) bool {
	return slices.Contains(codes, x.DType) && flags&QuantizeX == 0 && scale.name.String() != "-"
}

func needSameK(left, right *operand) {
	if left.k != right.k {
		refuse("%v of shape %v has K = %d, expected K = %d as in %v of shape %v", right.data.name,
			shape(right.data.Shape), right.k, left.k, left.data.name, shape(left.data.Shape))
	}
}

// multiply finishes c.gemm, whose scalars are set, and runs it.
func (c *call) multiply(left, right *operand, global, bias, out *Tensor, accumulate bool) error {
	x, m, n := left.data, left.rows, right.rows
	if bias.present() {
		bias.needType(floats)
		if !bias.is(nil, n) && !bias.isMatrix(1, n) && !bias.isMatrix(m, n) && !bias.is(x.leading(), n) {
			bias.refuseShape("[%d], [1, %d] or %v", n, n, joined(x.leading(), n))
		}
	}
	n = c.gemm.Gate.Columns(n)
	if out.present() {
		if out.needType(floats); !out.is(x.leading(), n) {
			if len(out.Shape) != 2 || out.Shape[0] < m || out.Shape[1] != n {
				out.refuseShape("%v, or [%d or more, %d]", joined(x.leading(), n), m, n)
			}
			out.Shape = append(c.outShape[:0], m, n)
		}
	}
	if !c.ready() || m == 0 || n == 0 {
		return nil
	}

	job := &c.gemm
	c.operand(left, &job.X)
	c.operand(right, &job.W)
	if left.factors != nil {
		job.X.Data.DType = quant.E4M3
		if c.viewIn(&job.XFactors, left.factors); job.XFactors.Rows < m {
			job.XFactors.Rows, job.XFactors.Cols, job.XFactors.RowStride = m, 1, job.XFactors.ColStride
		}
	}
	c.viewIn(&job.Global, global)
	if c.viewIn(&job.Bias, bias); job.Bias.Rows == 1 {
		job.Bias.Rows, job.Bias.RowStride = m, 0
	}

	var staged Tensor // takes the result when the leading axes of out do not merge
	merges := out.asMatrix(&job.Out)
	if !merges {
		if staged = c.scratchLike(out); accumulate {
			c.assign(&staged, out)
		}
		job.Out = c.view(&staged)
	}
	if accumulate {
		job.Bias, job.Beta = job.Out, 1
	} else if !bias.present() {
		job.Beta = 0
	}
	job.Batches = 1
	if must(c.backend.Gemm(c.host, job)); !merges {
		c.assign(out, &staged)
	}
	return nil
}

// FP8Product is Out = XScales * X @ W^T, with plain MXFP4 weights.
type FP8Product struct {
	Names      string // what the caller calls the tensors
	X          Tensor // E4M3 [M, K]
	XScales    Tensor // float32 [M, 1] or [M]
	W, WScales Tensor
	Out        Tensor
}

// GemmFP8 computes an FP8Product. The activations are decoded exactly, like the weights.
func GemmFP8(host backend.Host, p *FP8Product) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, factors, w, wScales := &p.X, &p.XScales, &p.W, &p.WScales
	c.inputsOf(p.Names, 0, x, factors, w, wScales)
	out := c.resultOf(p.Names, 4, &p.Out)
	x.needRank(onlyE4M3, 2, "[M, K]")
	w.needRank(codes, 2, "[N, K/2]")
	left, right := dense(x, onlyE4M3), fp4(w, 0)
	needSameK(&left, &right)
	right.scaledBy(wScales, mxScales, false)
	if factors.needType(onlySingle); !factors.is(nil, left.rows) {
		factors.needShape(x, x.leading(), 1)
	}
	c.gemm.Alpha = 1
	left.factors = factors
	return c.multiply(&left, &right, &absent, &absent, out, false)
}
