package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// The values of the options, in the order of their constants.
var (
	roundings    = []string{quant.Floor: "floor", quant.RCeil: "rceil", quant.Even: "even", quant.Ceil: "ceil"}
	activations  = []string{"none", "silu", "gelu", "gelu_tanh", "clamped_swiglu", "relu2"}
	scaleLayouts = []string{plainScales: "plain", paddedScales: "padded", shuffledScales: "shuffled"}
)

const (
	plainScales = iota
	paddedScales
	shuffledScales
)

// Packed is where an MXFP4 quantizer writes.
type Packed struct {
	Codes, Scales Tensor
	Layout        string // of Scales: "plain", "padded" or "shuffled"
}

// packed checks the results for rows of k values, and returns a job that lacks only its input and rounding.
func (c *call) packed(out *Packed, rows, k int) (job quant.Quantize, run bool) {
	q, scale := c.result("q", &out.Codes), c.result("scale", &out.Scales)
	layout, blocks := choose("scale_layout", out.Layout, scaleLayouts), quant.CeilDiv(k, quant.MXBlock)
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

// Quantize turns x [..., K] into MXFP4.
func Quantize(host backend.Host, x *Tensor, rounding string, out *Packed) (err error) {
	c := begin(host)
	defer c.end(&err)
	x = c.input("x", x)
	x.needValues(2)
	mode := quant.Rounding(choose("rounding", rounding, roundings))
	var run bool
	if c.quantize, run = c.packed(out, x.rows(), x.cols()); !run {
		return nil
	}
	c.quantize.X, c.quantize.Rounding = c.view(x), mode
	return c.backend.Quantize(host, &c.quantize)
}

// RoundToE2M1 packs x [..., K] at scale 1.
func RoundToE2M1(host backend.Host, x, q *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, q = c.input("x", x), c.result("q", q)
	x.needValues(2)
	q.needResult(codes, x.rows(), x.cols()/2)
	if !c.ready() || x.empty() {
		return nil
	}
	return c.backend.Quantize(host, &quant.Quantize{X: c.view(x), Codes: c.view(q)})
}

// GatedQuantize turns activation(x[..., :K]) * x[..., K:] into MXFP4.
func GatedQuantize(host backend.Host, x *Tensor, activation string, out *Packed) (err error) {
	c := begin(host)
	defer c.end(&err)
	x = c.input("x", x)
	x.needValues(4)
	c.gated.Activation = quant.SiLU + quant.Activation(choose("activation", activation, activations[quant.SiLU:quant.GELUTanh+1]))
	var run bool
	if c.gated.Quantize, run = c.packed(out, x.rows(), x.cols()/2); !run {
		return nil
	}
	c.gated.X = c.view(x)
	return c.backend.GatedQuantize(host, &c.gated)
}

// Norm is one RMS norm of NormQuantize: see quant.Norm.
type Norm struct {
	X, Weight Tensor
	Epsilon   float64
	Out       Tensor
}

// NormQuantize turns the RMS norm of first.X + residual into MXFP4, and normalises second.X if it is present.
// The residual, the sum and first.Out are optional.
func NormQuantize(host backend.Host, first, second *Norm, residual, sum *Tensor, out *Packed) (err error) {
	c := begin(host)
	defer c.end(&err)
	x1, weight1 := c.input("x1", &first.X), c.input("x1_weight", &first.Weight)
	x2, weight2 := c.input("x2", &second.X), c.input("x2_weight", &second.Weight)
	residual = c.input("res1", residual)
	out1, out2 := c.optionalResult("out1", &first.Out), c.optionalResult("out2", &second.Out)
	sum = c.optionalResult("out_res1", sum)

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
	if c.norm.Quantize, run = c.packed(out, rows, k); !run {
		return nil
	}
	c.norm.First = c.normOf(x1, weight1, first.Epsilon, out1)
	c.norm.First.Residual, c.norm.First.Sum = c.view(residual), c.view(sum)
	if !x2.empty() {
		c.norm.Second = c.normOf(x2, weight2, second.Epsilon, out2)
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

// QuantizeNVFP4 turns x [..., K] into NVFP4 under the global scale that is given. Without one, it writes the
// scale that suits x to found.
func QuantizeNVFP4(host backend.Host, x, given, q, scale, found *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, given = c.input("x", x), c.input("global_scale", given)
	q, scale = c.result("q", q), c.result("scale", scale)
	global := given
	if !given.present() {
		global = c.result("global_scale", found)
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

// QuantizeAWQ rounds weight [N, K] to nearest into AWQ's layout.
func QuantizeAWQ(host backend.Host, weight *Tensor, group int, qweight, scales, qzeros *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	weight = c.input("weight", weight)
	qweight, scales, qzeros = c.result("qweight", qweight), c.result("scales", scales), c.result("qzeros", qzeros)
	weight.needRank(floats, 2, "[N, K]")
	weight.needMultiple(0, quant.AWQColumns, "N")
	n, k := weight.Shape[0], weight.Shape[1]
	if group < 1 || k%group != 0 {
		refuse("group_size is %d, expected a positive divisor of K in weight of shape %v", group, shape(weight.Shape))
	}
	qweight.needResult(onlyWords, k, n/quant.AWQColumns)
	scales.needResult(halves, k/group, n)
	qzeros.needResult(onlyWords, k/group, n/quant.AWQColumns)
	if !c.ready() || weight.empty() {
		return nil
	}
	return c.backend.QuantizeAWQ(host, &quant.QuantizeAWQ{
		W: c.view(weight), Codes: c.view(qweight), Scales: c.view(scales), Zeros: c.view(qzeros), Group: group,
	})
}
