package cuda

import (
	"math"

	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// task is one product, dense or by experts, as the GEMM kernels see it.
type task struct {
	// For experts, W, Bias and Global are the first one's, and Out has a row for each slot or each sorted row.
	*quant.Gemm
	strides  groupStrides
	rounding quant.Rounding // if QuantizeX

	stack    *quant.Stack // nil for a dense product
	routing  plan.Routing
	tokens   int
	weighted bool
	isSecond bool // its activations are the results of a layer's first product
}

// groupStrides are the bytes from one batch or expert to the next.
type groupStrides struct{ x, xScales, w, wScales, out, wZeros, bias, global int }

func denseTask(job *quant.Gemm) task {
	t := task{Gemm: job, rounding: quant.Even, tokens: job.X.Rows, weighted: job.XFactors.Present()}
	if s := &job.BatchStrides; job.Batches > 1 {
		t.strides = groupStrides{
			x: s.X * job.X.Data.DType.Bytes(), xScales: s.XScales,
			w: s.W * job.W.Data.DType.Bytes(), wScales: s.WScales * job.W.Scales.DType.Bytes(),
			out: s.Out * job.Out.DType.Bytes(),
		}
	}
	return t
}

// valueType holds the activations exactly.
func (t *task) valueType() quant.DType {
	if t.X.Format == quant.Dense && !t.QuantizeX && t.X.Data.DType != quant.E4M3 {
		return t.X.Data.DType
	}
	return quant.BF16
}

// multipliesXAsItIs reports whether tiles of X are runs of rows of one matrix, and need no converting.
func (t *task) multipliesXAsItIs() bool {
	return t.X.Format == quant.Dense && !t.QuantizeX && t.X.Data.DType == t.valueType() &&
		t.Batches <= 1 && (t.stack == nil || t.isSecond)
}

// allWeights are those of every expert or batch. It reports false if batches do not lie as the rows of one matrix.
func (t *task) allWeights() (all quant.Operand, ok bool) {
	if t.stack != nil {
		return t.stack.All, true
	}
	all = t.W
	all.Rows *= max(t.Batches, 1)
	return all, t.joinBatches(&all.Data, t.strides.w) && t.joinBatches(&all.Scales, t.strides.wScales)
}

// joinBatches extends the first batch's matrix over the others, and reports whether they follow it without a gap.
func (t *task) joinBatches(m *quant.Matrix, strideBytes int) bool {
	if t.Batches <= 1 {
		return true
	}
	follow := strideBytes == m.Rows*rowStrideBytes(m)
	m.Rows *= t.Batches
	return follow && m.Rows <= math.MaxInt32
}

func (t *task) inHalves() bool { return t.Gate.Paired() && t.Gate.Pairing == quant.Halves }

// activations says how a kernel reads X.
type activations struct {
	xFormat      quant.Format
	xAccess      access
	xScaleLayout layout
	xRounding    quant.Rounding // 0 if they are not quantized
}

// lines says which rows belong together: see lines.cuh.
type lines struct {
	activation quant.Activation
	pairing    quant.Pairing
}

// epilogue says how a kernel turns sums into results: see epilogue.cuh.
type epilogue struct {
	outType, biasType                  quant.DType
	vectorStores, rowGlobals, weighted bool
	lines
}

// operands is what gemm.cu needs to know of a task besides its plan.
type operands struct {
	activations
	weights
	epilogue
}

// operands reports false if only gemm_plain.cu can take the task.
func (t *task) operands() (o operands, fast bool) {
	o.activations, o.epilogue = t.activations(), t.epilogue()
	bytes := t.Gate.Columns(4) * t.Out.DType.Bytes()
	o.vectorStores = t.W.Rows%4 == 0 && rowsAligned(&t.Out, bytes) && t.strides.out%bytes == 0 &&
		(!t.Bias.Present() || t.Bias.RowStride == 0 || t.X.Rows == 1)
	if o.vectorStores && t.Bias.Present() {
		o.biasType = t.Bias.DType
	}
	o.weights, fast = formats[t.W.Format].describe(t)
	return o, fast && t.valueType() != quant.F32 && t.W.K > 0 && t.W.K%32 == 0 && t.strides.w%16 == 0 &&
		(!t.inHalves() || t.W.Rows%64 == 0)
}

func (t *task) activations() activations {
	x := &t.X
	a := activations{xFormat: x.Format, xAccess: floatAccess(&x.Data), xScaleLayout: scaleLayout(x)}
	if t.QuantizeX {
		a.xRounding = t.rounding
	}
	if x.Format != quant.Dense {
		a.xAccess = 0
		if hasWords(x) && t.strides.x%4 == 0 {
			a.xAccess = vector
		}
	} else if t.strides.x%16 != 0 {
		a.xAccess %= vector
	}
	return a
}

func (t *task) epilogue() epilogue {
	e := epilogue{outType: t.Out.DType, rowGlobals: t.Global.Cols > 1, weighted: t.weighted}
	e.activation = t.Gate.Activation
	if t.Gate.Paired() {
		e.pairing = t.Gate.Pairing
	}
	return e
}

func (t *task) problem(o *operands) plan.Problem {
	return plan.Problem{
		M: t.tokens, N: t.W.Rows, K: t.W.K, Batches: max(t.Batches, 1),
		Format: o.wFormat, GroupBlocks: o.groupBlocks, Halves: t.inHalves(), Routing: t.routing,
		MayUseFP8: t.Precision == quant.FP8 && t.W.Format == quant.MXFP4,
		DirectX:   t.multipliesXAsItIs() && formats[o.wFormat].takesKInOrder(t, o.weights),
	}
}
