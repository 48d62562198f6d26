package cuda

import (
	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// delivery says how a call's operands and results move. Unlike the plan it depends on their layouts, and it has no
// effect on the order of a sum.
type delivery struct {
	usesTMA    bool // see tma_producer.cuh
	overlapped bool // see overlap.cuh
	directX    bool // see tma_producer.cuh
	boxTokens  int  // see tma_store.cuh
}

func (d delivery) String() string {
	text := "loads=threads"
	if d.usesTMA {
		text = "loads=tma"
	}
	if d.boxTokens > 0 {
		text += " stores=tma"
	} else {
		text += " stores=threads"
	}
	if d.overlapped {
		text += " overlapped"
	} else if d.directX {
		text += " direct"
	}
	return text
}

// Tiles of experts with fewer tokens are mostly padding, which a tensor map would store too.
const leastBoxedSortedTokens = 48

func (t *task) weightsSuitTMA(o *operands) bool {
	all, ok := t.allWeights()
	return ok && formats[o.wFormat].suitsTMA(all, o.weights)
}

// dropNeedlessPrePass takes it out of the plan, with its scratch, if X can be loaded directly.
func dropNeedlessPrePass(p *plan.Plan, problem *plan.Problem, t *task, o *operands) {
	if p.MayLoadDirectly(problem) && suitsTMA(&t.X.Data) && t.weightsSuitTMA(o) {
		p.PreparedBytes = 0
	}
}

func deliveryOf(p *plan.Plan, t *task, o *operands) (d delivery) {
	if !p.MayUseTMA() || !t.weightsSuitTMA(o) {
		return d
	}
	d.usesTMA, d.directX = true, !p.HasPrePass()
	// Other activations need more registers than a producer has.
	xIsLight := o.xAccess >= vector && o.xAccess != access(quant.F32)+vector && o.xScaleLayout != shuffledStrided
	d.overlapped = p.MayOverlap() && p.HasPrePass() && xIsLight
	tokenBytes := t.Gate.Columns(p.Rows()) * o.outType.Bytes()
	out := t.Out
	oneMap := t.joinBatches(&out, t.strides.out) && (t.Batches <= 1 || t.X.Rows%p.Tokens == 0) // no tile spans two batches
	if p.Persistent() && o.vectorStores && oneMap && suitsTMA(&out) && tokenBytes%128 == 0 &&
		(p.Schedule == plan.Batched || (p.Tokens >= leastBoxedSortedTokens && !o.weighted)) {
		d.boxTokens = boxTokens(p, tokenBytes)
	}
	return d
}

// boxTokens is the largest whole fraction of a tile's tokens whose results fit a buffer, or 0.
func boxTokens(p *plan.Plan, tokenBytes int) int {
	tokens := p.Tokens
	for tokens > 0 && (p.Tokens%tokens != 0 || tokens*tokenBytes > p.XStageBytes) {
		tokens -= 8
	}
	return tokens
}

func suitsTMA(m *quant.Matrix) bool {
	rowBytes, strideBytes := m.Cols*m.DType.Bytes(), rowStrideBytes(m)
	return rowsAligned(m, 16) && rowBytes%16 == 0 && strideBytes%16 == 0 && rowBytes <= strideBytes && strideBytes < 1<<40
}

func boxed(m *quant.Matrix, rows, bytes int) gpu.Tensor {
	axis := gpu.Axis{Size: m.Rows, StrideBytes: rowStrideBytes(m), Box: rows}
	return gpu.Tensor{
		Address: address(m.Data), RowBytes: m.Cols * m.DType.Bytes(), BoxBytes: bytes, Axes: [4]gpu.Axis{axis},
	}
}

// tensorMaps is Maps of tma_producer.cuh.
type tensorMaps struct {
	w      struct{ codes, scales, zeros gpu.TensorMap }
	x, out gpu.TensorMap
}

func (maps *tensorMaps) fill(host backend.Host, t *task, p *plan.Plan, d delivery) error {
	if _, ok := host.(*rehearsal); ok {
		return nil
	}
	device, err := gpu.OpenFor(host.Device(), host.Stream())
	if err != nil {
		return err
	}
	rows := p.Rows()
	if t.inHalves() {
		rows /= 2
	}
	all, _ := t.allWeights()
	codes, scales, zeros := formats[t.W.Format].tensors(all, rows)
	var x, out gpu.Tensor
	if d.directX {
		x = boxed(&t.X.Data, p.Tokens/p.Widths, 128)
		x.Swizzled = true
	}
	if d.boxTokens > 0 {
		results := t.Out
		t.joinBatches(&results, t.strides.out)
		out = boxed(&results, d.boxTokens, 128)
		out.Swizzled = true
	}
	targets := [...]*gpu.TensorMap{&maps.w.codes, &maps.w.scales, &maps.w.zeros, &maps.x, &maps.out}
	for i, tensor := range [...]gpu.Tensor{codes, scales, zeros, x, out} {
		if tensor.Address == 0 {
			continue
		}
		if err := device.MapTensor(tensor, targets[i]); err != nil {
			return err
		}
	}
	return nil
}
