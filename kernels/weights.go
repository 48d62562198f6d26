package kernels

import (
	"slices"

	"aiter_go/quant"
)

// Weights are a layer's, or a stack of experts', in any format. The last three are optional.
type Weights struct{ Q, Scale, Zeros, GlobalScale, Bias Tensor }

// stacking is the number of axes that precede those of one matrix.
type stacking int

const (
	single stacking = iota
	stacked
)

// needMatrices takes the names of a matrix's two axes, for the message.
func (t *Tensor) needMatrices(dtypes []*DType, s stacking, axes string) {
	if t.needType(dtypes); len(t.Shape) != 2+int(s) {
		t.refuseShape("%d dimensions: [%s%s]", 2+s, [...]string{stacked: "E, "}[s], axes)
	}
	t.needRows(dtypes)
}

// weights checks packed weights, whose tensors tell their format. A stack is one operand: see quant.Stack.
func weights(q, scale, zeros *Tensor, flags Flags, s stacking) operand {
	if zeros.present() || q.DType == I32 {
		if flags&(WShuffled|WScaleShuffled) != 0 {
			refuse("%v is said to be shuffled, but only FP4 weights have that layout", q.name)
		}
		return awq(q, scale, zeros, s)
	}
	q.needMatrices(codes, s, "N, K/2")
	if flags&WShuffled != 0 && q.Shape[s]%quant.WeightGroupRows != 0 {
		q.refuseShape("shuffled weights, whose N and K/2 are multiples of 16")
	}
	o := fp4(q, flags)
	o.scaledBy(scale, anyScales, flags&WScaleShuffled != 0)
	return o
}

// stack is a checked quant.Stack whose memory is not yet looked at.
type stack struct {
	all           operand
	count, n, k   int
	globals, bias *Tensor
}

// stack admits and checks experts' weights. The caller's names for the five tensors start at word first.
func (c *call) stack(names string, first int, w *Weights, flags Flags) stack {
	c.inputsOf(names, first, &w.Q, &w.Scale, &w.Zeros, &w.GlobalScale, &w.Bias)
	q, s := &w.Q, stack{globals: &w.GlobalScale, bias: &w.Bias}
	if s.all = weights(q, &w.Scale, &w.Zeros, flags, stacked); slices.Contains(q.Shape, 0) {
		q.refuseShape("no dimension of 0")
	}
	if s.count, s.n, s.k = q.Shape[0], s.all.rows, s.all.k; s.all.format.Traits().Transposed {
		s.k /= s.count
	} else {
		s.n /= s.count
	}
	if t := s.globals; t.present() {
		if t.needType(onlySingle); !t.is(nil, s.count) && !t.isMatrix(s.count, 1) && !t.isMatrix(s.count, 2) {
			t.refuseShape("[%d], or [%d, 2] for gate and up rows", s.count, s.count)
		}
	}
	if s.bias.present() {
		if s.bias.needType(floats); !s.bias.isMatrix(s.count, s.n) {
			s.bias.needShape(q, []int{s.count}, s.n)
		}
	}
	if flags&QuantizeX != 0 && s.all.format != quant.MXFP4 {
		refuse("quantize_activations needs mxfp4 weights, and %v is %v", q.name, s.all.format)
	}
	return s
}

// twoGlobals reports whether gate rows and up rows each have their global scale.
func (s *stack) twoGlobals() bool { return s.globals.isMatrix(s.count, 2) }

// needK asks for weights that take k values, the number that another tensor gives.
func (s *stack) needK(k int, other *Tensor) {
	if q := s.all.data; s.k != k {
		refuse("%v of shape %v has K = %d, expected K = %d from %v of shape %v",
			q.name, shape(q.Shape), s.k, k, other.name, shape(other.Shape))
	}
}

func (c *call) viewStack(s *stack, into *quant.Stack) {
	c.operand(&s.all, &into.All)
	into.Count, into.N, into.K = s.count, s.n, s.k
	c.viewIn(&into.Bias, s.bias)
	if c.viewIn(&into.Globals, s.globals); len(s.globals.Shape) == 1 {
		column := &into.Globals
		column.Rows, column.Cols, column.RowStride, column.ColStride = s.count, 1, column.ColStride, 1
	}
}
