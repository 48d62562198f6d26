package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// AWQTensors are a layer's weights as AutoAWQ names and stores them.
type AWQTensors struct{ QWeight, Scales, QZeros Tensor }

func (c *call) awqInputs(w *AWQTensors) operand {
	return awq(c.input("qweight", &w.QWeight), c.input("scales", &w.Scales), c.input("qzeros", &w.QZeros), single)
}

// awq checks AWQ's three tensors. The operand of a stack has the rows of one expert, and the k of all.
func awq(qweight, scales, qzeros *Tensor, s stacking) operand {
	qweight.needMatrices(onlyWords, s, "K, N/8")
	scales.needMatrices(halves, s, "K/G, N")
	qzeros.needMatrices(onlyWords, s, "K/G, N/8")
	k, words, groups := qweight.Shape[s], qweight.cols(), scales.Shape[s]
	n := qweight.needDerived(words*quant.AWQColumns, "N")
	if scales.cols() != n || s == stacked && scales.Shape[0] != qweight.Shape[0] {
		scales.needShape(qweight, joined(qweight.Shape[:s], groups), n)
	}
	if k > 0 && (groups == 0 || k%groups != 0) {
		scales.refuseShape("one row for each group: a number that divides K = %d of %v", k, qweight.name)
	}
	qzeros.needShape(scales, scales.leading(), words)
	group := 1
	if k > 0 {
		group = k / groups
	}
	return operand{
		format: quant.AWQ, rows: n, k: qweight.rows(), group: group, data: qweight, scales: scales, zeros: qzeros,
	}
}

// GemmAWQArgs are those of GemmAWQ.
type GemmAWQArgs struct {
	X Tensor
	AWQTensors
	Bias, Out Tensor
}

// GemmAWQ computes x [..., K] times AWQ weights, plus an optional bias.
func GemmAWQ(host backend.Host, a *GemmAWQArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x := c.input("x", &a.X)
	right := c.awqInputs(&a.AWQTensors)
	left := right.activations(x)
	needSameK(&left, &right)
	bias, out := c.input("bias", &a.Bias), c.result("result", &a.Out)
	c.gemm.Alpha, c.gemm.Beta = 1, 1
	return c.multiply(&left, &right, &absent, bias, out, false)
}

// DequantizeAWQArgs are those of DequantizeAWQ.
type DequantizeAWQArgs struct {
	AWQTensors
	Out Tensor
}

// DequantizeAWQ decodes AWQ's layout to [K, N], in the type of its scales.
func DequantizeAWQ(host backend.Host, a *DequantizeAWQArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	source := c.awqInputs(&a.AWQTensors)
	return c.dequantize(&source, &absent, &a.Out, source.k, source.rows)
}

// QuantizeAWQArgs are those of QuantizeAWQ.
type QuantizeAWQArgs struct {
	Weight    Tensor
	GroupSize int
	AWQTensors
}

// QuantizeAWQ rounds weight [N, K] to nearest into AWQ's layout.
func QuantizeAWQ(host backend.Host, a *QuantizeAWQArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	weight, group := c.input("weight", &a.Weight), a.GroupSize
	qweight, scales, qzeros := c.result("qweight", &a.QWeight), c.result("scales", &a.Scales), c.result("qzeros", &a.QZeros)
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
