package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// The values of the options, in the order of their constants.
var (
	roundings    = []string{quant.Floor: "floor", quant.RCeil: "rceil", quant.Even: "even", quant.Ceil: "ceil"}
	scaleLayouts = []string{plainScales: "plain", paddedScales: "padded", shuffledScales: "shuffled"}
)

const (
	plainScales = iota
	paddedScales
	shuffledScales
)

// Packed is where an MXFP4 quantizer writes.
type Packed struct {
	Q, Scale    Tensor
	ScaleLayout string // "plain", "padded" or "shuffled"
}

// packed checks the results for rows of k values, and returns a job that lacks only its input and rounding.
func (c *call) packed(out *Packed, rows, k int) (job quant.Quantize, run bool) {
	q, scale := c.result("q", &out.Q), c.result("scale", &out.Scale)
	layout, blocks := choose("scale_layout", out.ScaleLayout, scaleLayouts), quant.CeilDiv(k, quant.MXBlock)
	if q.needResult(codes, rows, k/2); layout == plainScales {
		scale.needResult(mxScales, rows, blocks)
	} else {
		scale.needPaddedScales(rows, blocks)
	}
	if !c.ready() || q.empty() {
		return job, false
	}
	return quant.Quantize{
		Codes: c.view(q), Scales: c.view(scale), ScalesShuffled: layout == shuffledScales, Rounding: quant.Even,
	}, true
}

// needValues asks for floats whose rows fill whole groups.
func (t *Tensor) needValues(group int) {
	t.needRows(floats)
	t.needMultiple(-1, group, "the last dimension")
}

// QuantizeArgs are those of Quantize.
type QuantizeArgs struct {
	X        Tensor
	Rounding string
	Packed
}

// Quantize turns x [..., K] into MXFP4.
func Quantize(host backend.Host, a *QuantizeArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x := c.input("x", &a.X)
	x.needValues(2)
	mode := quant.Rounding(choose("rounding", a.Rounding, roundings))
	var run bool
	if c.quantize, run = c.packed(&a.Packed, x.rows(), x.cols()); !run {
		return nil
	}
	c.quantize.X, c.quantize.Rounding = c.view(x), mode
	return c.backend.Quantize(host, &c.quantize)
}

// RoundToE2M1 packs x [..., K] at scale 1.
func RoundToE2M1(host backend.Host, a *UnaryArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, q := c.input("x", &a.X), c.result("q", &a.Out)
	x.needValues(2)
	q.needResult(codes, x.rows(), x.cols()/2)
	if !c.ready() || x.empty() {
		return nil
	}
	return c.backend.Quantize(host, &quant.Quantize{X: c.view(x), Codes: c.view(q)})
}

// GatedQuantizeArgs are those of GatedQuantize.
type GatedQuantizeArgs struct {
	X          Tensor
	Activation string
	Packed
}

// GatedQuantize turns activation(x[..., :K]) * x[..., K:] into MXFP4.
func GatedQuantize(host backend.Host, a *GatedQuantizeArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x := c.input("x", &a.X)
	x.needValues(4)
	offered := activations[quant.SiLU : quant.GELUTanh+1]
	c.gated.Activation = quant.SiLU + quant.Activation(choose("activation", a.Activation, offered))
	var run bool
	if c.gated.Quantize, run = c.packed(&a.Packed, x.rows(), x.cols()/2); !run {
		return nil
	}
	c.gated.X = c.view(x)
	return c.backend.GatedQuantize(host, &c.gated)
}

// NormQuantizeArgs are those of NormQuantize: see quant.Norm. X2, Res1, OutRes1 and Out1 are optional.
type NormQuantizeArgs struct {
	X1, X1Weight, X2, X2Weight, Res1 Tensor
	X1Epsilon, X2Epsilon             float64
	Packed
	Out1, Out2, OutRes1 Tensor
}

// NormQuantize turns the RMS norm of X1 + Res1 into MXFP4, and normalises X2.
func NormQuantize(host backend.Host, a *NormQuantizeArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x1, weight1 := c.input("x1", &a.X1), c.input("x1_weight", &a.X1Weight)
	x2, weight2 := c.input("x2", &a.X2), c.input("x2_weight", &a.X2Weight)
	residual := c.input("res1", &a.Res1)
	out1, out2 := c.optionalResult("out1", &a.Out1), c.optionalResult("out2", &a.Out2)
	sum := c.optionalResult("out_res1", &a.OutRes1)

	x1.needValues(2)
	rows, k := x1.rows(), x1.cols()
	weight1.needNormWeight(x1)
	if residual.present() {
		residual.needType(floats)
		residual.needShape(x1, x1.leading(), k)
	}
	if x2.present() {
		x2.needRows(floats)
		x2.needShape(x1, x1.leading(), x2.cols())
		weight2.needNormWeight(x2)
		if k == 0 && !x2.empty() {
			x1.refuseShape("at least one column when x2 is given")
		}
	}
	out1.needResult(floats, rows, k)
	out2.needResult(floats, rows, x2.cols())
	sum.needResult(floats, rows, k)
	var run bool
	if c.norm.Quantize, run = c.packed(&a.Packed, rows, k); !run {
		return nil
	}
	c.norm.First = c.normOf(x1, weight1, a.X1Epsilon, out1)
	c.norm.First.Residual, c.norm.First.Sum = c.view(residual), c.view(sum)
	if !x2.empty() {
		c.norm.Second = c.normOf(x2, weight2, a.X2Epsilon, out2)
	}
	return c.backend.NormQuantize(host, &c.norm)
}

func (t *Tensor) needNormWeight(x *Tensor) {
	if t.needType(floats); !t.isMatrix(1, x.cols()) {
		t.needShape(x, nil, x.cols())
	}
}

func (c *call) normOf(x, weight *Tensor, epsilon float64, out *Tensor) quant.Norm {
	return quant.Norm{X: c.view(x), Weight: c.view(weight), Epsilon: float32(epsilon), Out: c.view(out)}
}

// QuantizeNVFP4Args are those of QuantizeNVFP4.
type QuantizeNVFP4Args struct{ X, GlobalScale, Q, Scale, Found Tensor }

// QuantizeNVFP4 turns x [..., K] into NVFP4 under the global scale that is given. Without one, it writes the
// scale that suits x to Found.
func QuantizeNVFP4(host backend.Host, a *QuantizeNVFP4Args) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, given := c.input("x", &a.X), c.input("global_scale", &a.GlobalScale)
	q, scale := c.result("q", &a.Q), c.result("scale", &a.Scale)
	global := given
	if !given.present() {
		global = c.result("global_scale", &a.Found)
	}
	x.needValues(quant.NVBlock)
	global.needGlobal()
	q.needResult(codes, x.rows(), x.cols()/2)
	scale.needResult(nvScales, x.rows(), x.cols()/quant.NVBlock)
	if !c.ready() || x.empty() && given.present() {
		return nil
	}
	job := quant.QuantizeNVFP4{Global: c.view(global), FindGlobal: !given.present()}
	if x.empty() {
		job.X = quant.NewMatrix(nil, x.DType.stored(), 0, quant.NVBlock)
		job.Codes, job.Scales = quant.NewMatrix(nil, quant.U8, 0, quant.NVBlock/2), quant.NewMatrix(nil, quant.U8, 0, 1)
	} else {
		job.X, job.Codes, job.Scales = c.view(x), c.view(q), c.view(scale)
	}
	return c.backend.QuantizeNVFP4(host, &job)
}
