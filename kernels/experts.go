package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Routing describes a quant.Routing.
type Routing struct {
	TopkIDs, TopkWeights  Tensor // [..., T]
	ExpertMap, ExpertMask Tensor // optional: int32 [G]
	NumTokens             Tensor // optional: one int32
}

// routing admits and checks a routing. The caller's names for the five tensors start at word first.
func (c *call) routing(names string, first int, r *Routing) {
	ids, weights, expertMap, mask, tokens := &r.TopkIDs, &r.TopkWeights, &r.ExpertMap, &r.ExpertMask, &r.NumTokens
	c.inputsOf(names, first, ids, weights, expertMap, mask, tokens)
	if ids.needRows(indices); ids.cols() == 0 || product(ids.Shape) >= sizeLimit {
		ids.refuseShape("at least one slot for each token, and fewer than 2^31 in all")
	}
	if weights.present() {
		weights.needType(floats)
		weights.needShape(ids, ids.leading(), ids.cols())
	}
	if expertMap.present() && mask.present() {
		refuse("expert_map and expert_mask are both given, expected at most one")
	}
	for _, t := range [...]*Tensor{expertMap, mask} {
		if t.present() {
			if t.needRank(onlyWords, 1, "[global experts]"); t.empty() {
				t.refuseShape("an entry for each global expert")
			}
		}
	}
	if tokens.present() {
		if tokens.needType(onlyWords); product(tokens.Shape) != 1 {
			tokens.refuseShape("one element")
		}
	}
}

func (c *call) viewRouting(r *Routing, into *quant.Routing) {
	c.viewIn(&into.IDs, &r.TopkIDs)
	c.viewIn(&into.Weights, &r.TopkWeights)
	c.viewIn(&into.Map, &r.ExpertMap)
	c.viewIn(&into.Mask, &r.ExpertMask)
	c.viewIn(&into.Tokens, &r.NumTokens)
}

// GroupedGemmArgs describe a quant.GroupedGemm, which is Weighted if TopkWeights is present.
type GroupedGemmArgs struct {
	Names string // what the caller calls the inputs, in this order
	X     Tensor // [..., K] for each token, or [..., T, K] for each slot
	W     Weights
	Routing
	Flags Flags
	Gate
	Precision string
	Out       Tensor // [..., T, N], or half as wide under a gate
}

// GroupedGemm multiplies each slot's activations by its expert.
func GroupedGemm(host backend.Host, a *GroupedGemmArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x, ids := c.inputOf(a.Names, 0, &a.X), &a.TopkIDs
	w := c.stack(a.Names, 1, &a.W, a.Flags)
	c.routing(a.Names, 6, &a.Routing)
	out := c.result("result", &a.Out)

	w.all.activations(x)
	w.needK(x.cols(), x)
	perSlot := x.is(ids.Shape, w.k)
	if !perSlot && !x.is(ids.leading(), w.k) {
		x.refuseShape("%v or %v to match topk_ids", joined(ids.leading(), w.k), joined(ids.Shape, w.k))
	}
	gate := a.Gate.over(w.all.data, w.n, w.twoGlobals())
	out.needResult([]*DType{x.DType}, product(ids.Shape), gate.Columns(w.n))
	permitted := precision(a.Precision)
	if !c.ready() || out.empty() {
		return nil
	}

	job := &quant.GroupedGemm{
		X: c.view(x), XPerSlot: perSlot, QuantizeX: a.Flags&QuantizeX != 0, Weighted: a.TopkWeights.present(),
		Gate: gate, Out: c.view(out),
		Precision: permitted,
	}
	c.viewStack(&w, &job.W)
	c.viewRouting(&a.Routing, &job.Routing)
	return c.backend.GroupedGemm(host, job)
}

// ExpertsArgs describe a quant.Experts.
type ExpertsArgs struct {
	Names    string // what the caller calls the inputs, in this order
	X        Tensor // [..., H]
	Up, Down Weights
	Routing
	Flags Flags // of both weights
	Gate
	WeighInput bool
	Precision  string
	Out        Tensor // like X
}

// Experts runs a layer of experts, from hidden states and a routing to the weighted sum.
func Experts(host backend.Host, a *ExpertsArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	x := c.inputOf(a.Names, 0, &a.X)
	up := c.stack(a.Names, 1, &a.Up, a.Flags)
	down := c.stack(a.Names, 6, &a.Down, a.Flags)
	c.routing(a.Names, 11, &a.Routing)
	out := c.result("result", &a.Out)

	if down.all.format != up.all.format || down.count != up.count {
		refuse("%v has %d experts in %v, expected %d in %v like %v",
			a.Down.Q.name, down.count, down.all.format, up.count, up.all.format, a.Up.Q.name)
	}
	up.all.activations(x)
	down.all.activations(x)
	up.needK(x.cols(), x)
	gate := a.Gate.over(up.all.data, up.n, up.twoGlobals())
	down.needK(gate.Columns(up.n), up.all.data)
	if down.n != up.k {
		refuse("%v of shape %v has N = %d, expected N = %d from %v of shape %v",
			a.Down.Q.name, shape(a.Down.Q.Shape), down.n, up.k, x.name, shape(x.Shape))
	}
	if down.twoGlobals() {
		down.globals.refuseShape("[%d]", down.count)
	}
	a.TopkWeights.required()
	a.TopkIDs.needShape(x, x.leading(), a.TopkIDs.cols())
	out.needResult([]*DType{x.DType}, x.rows(), x.cols())
	permitted := precision(a.Precision)
	if !c.ready() || out.empty() {
		return nil
	}

	job := &quant.Experts{
		X: c.view(x), Gate: gate, QuantizeX: a.Flags&QuantizeX != 0, WeighFirst: a.WeighInput, Out: c.view(out),
		Precision: permitted,
	}
	c.viewStack(&up, &job.Up)
	c.viewStack(&down, &job.Down)
	c.viewRouting(&a.Routing, &job.Routing)
	return c.backend.Experts(host, job)
}
