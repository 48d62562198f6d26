package cpu

import (
	"slices"
	"sort"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

const (
	// groupRows is the most slots that one product serves.
	groupRows = 3 * pairedRows
	// waveBytes is the most prepared activations that are held at once, unless one product needs more.
	waveBytes = 32 << 20
)

// A group is slots that go to one expert.
type group struct {
	expert int
	slots  []int32
}

// route returns each slot's expert, or -1, and the groups in the order of the experts.
func route(routing *quant.Routing, count int) (experts []int32, groups []group) {
	experts = make([]int32, routing.Slots())
	filled := make([]int32, 0, len(experts))
	for slot := range experts {
		if experts[slot] = int32(routing.Expert(slot, count)); experts[slot] >= 0 {
			filled = append(filled, int32(slot))
		}
	}
	slices.SortStableFunc(filled, func(a, b int32) int { return int(experts[a] - experts[b]) })
	for len(filled) > 0 {
		expert := experts[filled[0]]
		size := sort.Search(min(len(filled), groupRows), func(i int) bool { return experts[filled[i]] != expert })
		groups, filled = append(groups, group{int(expert), filled[:size]}), filled[size:]
	}
	return experts, groups
}

// GroupedGemm runs a product for each expert that has slots.
func (Backend) GroupedGemm(host backend.Host, job *quant.GroupedGemm) error {
	experts, groups := route(&job.Routing, job.W.Count)
	for slot, expert := range experts {
		if expert < 0 {
			clear(job.Out.From(slot, 0)[:job.Out.Cols*job.Out.DType.Bytes()])
		}
	}
	return newCall(host).multiplyGroups(job, groups)
}

// Experts runs both products and sums each token's slots.
func (Backend) Experts(host backend.Host, job *quant.Experts) error {
	c, hiddenBytes := newCall(host), quant.RoundUp(job.HiddenBytes(), 64)
	experts, groups := route(&job.Routing, job.Up.Count)
	return c.withScratch(hiddenBytes+job.SlotBytes(), func(scratch []byte) error {
		first, second := job.Products(scratch[:hiddenBytes], scratch[hiddenBytes:])
		if err := c.multiplyGroups(&first, groups); err != nil {
			return err
		}
		if err := c.multiplyGroups(&second, groups); err != nil {
			return err
		}
		return c.sumSlots(job, &second.Out, experts)
	})
}

func (c *call) sumSlots(job *quant.Experts, y *quant.Matrix, experts []int32) error {
	perToken := job.Routing.IDs.Cols
	return c.eachSegment(job.Out.Rows, job.Out.Cols, perToken*segmentNanos, func(w *worker, token, first, count int) {
		sums := w.others[:quant.RoundUp(count, vectorFloats)]
		clear(sums)
		for slot := token * perToken; slot < (token+1)*perToken; slot++ {
			if experts[slot] >= 0 {
				w.load(w.values[:], y, slot, first, count)
				w.combine(sums, w.values[:], 1, 1, job.SumWeight(slot), len(sums))
			}
		}
		w.store(&job.Out, token, first, sums[:count])
	})
}

// planGroup returns the whole product of a group, as a tile.
func (c *call) planGroup(job *quant.GroupedGemm, g group) tile {
	one := job.W.Epilogue(g.expert, job.Gate)
	one.X, one.QuantizeX, one.Out = quant.Operand{Rows: len(g.slots), K: job.W.K, Data: job.X}, job.QuantizeX, job.Out
	one.Precision = job.Precision
	weights := &job.W.All
	origin, k := job.W.Origin(g.expert)
	if weights.K != job.W.K { // stacked along K
		own := *weights
		own.K, own.Data.Data = job.W.K, own.Data.From(k, 0)
		own.Scales.Data, own.Zeros.Data = own.Scales.From(k/own.Group, 0), own.Zeros.From(k/own.Group, 0)
		weights = &own
	}
	p := c.newPlan(&one, weights, origin)
	p.rounding = quant.RCeil
	return tile{plan: *p, grouped: job, slots: g.slots}
}

// multiplyGroups writes the rows of Out that the groups name, as many groups at a time as the scratch holds.
func (c *call) multiplyGroups(job *quant.GroupedGemm, groups []group) error {
	products, total, largest := make([]tile, len(groups)), 0, 0
	for i, g := range groups {
		products[i] = c.planGroup(job, g)
		total, largest = total+products[i].scratchBytes(), max(largest, products[i].scratchBytes())
	}
	return c.withScratch(min(total, max(waveBytes, largest)), func(scratch []byte) (err error) {
		for len(products) > 0 && err == nil {
			count := 0
			for free := scratch; count < len(products) && products[count].scratchBytes() <= len(free); count++ {
				products[count].place(free)
				free = free[products[count].scratchBytes():]
			}
			err, products = c.multiplyWave(job, products[:count]), products[count:]
		}
		return err
	})
}

// multiplyWave lets the threads share out the tiles of all the products together.
func (c *call) multiplyWave(job *quant.GroupedGemm, products []tile) error {
	var rows, tiles runs
	nanos := 0
	for i := range products {
		p := &products[i]
		rows, tiles, nanos = rows.add(p.preparedUnits()), tiles.add(p.tiles()), nanos+p.tiles()*p.tileNanos()
	}
	err := c.eachSegment(rows.total(), job.W.K, products[0].prepareNanos(), func(w *worker, index, first, count int) {
		product, unit := rows.find(index)
		w.prepare(&products[product], unit, first, count)
	})
	if err != nil {
		return err
	}
	return c.each(tiles.total(), nanos/tiles.total(), func(w *worker, index int) {
		product, index := tiles.find(index)
		t := products[product]
		w.compute(&t, index)
	})
}

// runs number the items of several lists in one sequence. They hold where each list ends.
type runs []int

func (r runs) add(count int) runs { return append(r, r.total()+count) }

func (r runs) total() int {
	if len(r) == 0 {
		return 0
	}
	return r[len(r)-1]
}

func (r runs) find(index int) (list, item int) {
	list = sort.SearchInts(r, index+1)
	return list, index - r[:list].total()
}
