package cuda

import (
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// routing and sortedSlots are those of experts/routing.cuh.
type routing struct {
	ids, weights, indices matrix
	tokens                uintptr
	slots, experts        uint32
}

type sortedSlots struct{ tiles, tileCount, rowOfSlot, slotOfRow, weightOfRow uintptr }

type maskParams struct {
	mask    matrix
	indices uintptr
}

type sortVariant struct{ threads, mostExperts int }

type sortParams struct {
	routing                           routing
	sorted                            sortedSlots
	tileTokens, mostTiles, slotsInCTA uint32
}

type combineVariant struct {
	rowAccess, outAccess access
	inFlight             int
}

type combineParams struct {
	routing          routing
	rows, out        matrix
	rowOfSlot        uintptr
	sums, slotsInSum uint32
}

var (
	mapOfMaskKernel = &family[struct{}, maskParams]{file: "experts/map_of_mask"}
	sortSlotsKernel = &family[sortVariant, sortParams]{file: "experts/sort_slots", takesSharedMemory: true}
	combineKernel   = &family[combineVariant, combineParams]{file: "experts/combine", takesSharedMemory: true}
)

// routingOf launches a kernel if the routing has a mask.
func routingOf(host backend.Host, r *quant.Routing, experts int) (routing, error) {
	out := routing{
		matrixOf(&r.IDs), matrixOf(&r.Weights), matrixOf(&r.Map), address(r.Tokens.Data), uint32(r.Slots()), uint32(experts),
	}
	if !r.Mask.Present() {
		return out, nil
	}
	indices, err := scratchMatrix(host, quant.I32, 1, r.Mask.Cols)
	if err != nil {
		return out, err
	}
	out.indices = matrixOf(&indices)
	return out, run(host, mapOfMaskKernel, struct{}{}, ctas(1, ctaThreads), &maskParams{matrixOf(&r.Mask), out.indices.data})
}

const (
	sortThreads = 1024
	// Each CTA counts every slot, so more of them would only add to the work.
	mostSortCTAs = 64
)

// sortSlots sorts the slots into the tiles of a plan.
func sortSlots(host backend.Host, r *routing, p *plan.Plan, withWeights bool) (sortedSlots, error) {
	slots, rows := int(r.slots), p.TokenTiles*p.Tokens
	scratch, err := host.Scratch(4 * (p.TokenTiles + 1 + slots + 2*rows))
	if err != nil {
		return sortedSlots{}, err
	}
	next := address(scratch)
	take := func(words int) uintptr {
		next += uintptr(4 * words)
		return next - uintptr(4*words)
	}
	params := sortParams{routing: *r, tileTokens: uint32(p.Tokens), mostTiles: uint32(p.TokenTiles)}
	params.sorted = sortedSlots{tiles: take(p.TokenTiles), tileCount: take(1), rowOfSlot: take(slots), slotOfRow: take(rows)}
	if withWeights {
		params.sorted.weightOfRow = take(rows)
	}
	count := min(quant.CeilDiv(slots, sortThreads), mostSortCTAs)
	params.slotsInCTA = uint32(quant.CeilDiv(slots, count))
	variant := sortVariant{sortThreads, plan.MostSortedExperts}
	return params.sorted, run(host, sortSlotsKernel, variant, ctas(count, sortThreads), &params)
}

// combine sums the rows of each out.Rows-th of the slots. It weighs them if the routing has weights.
func combine(host backend.Host, r *routing, sorted *sortedSlots, rows, out *quant.Matrix) error {
	params := combineParams{*r, matrixOf(rows), matrixOf(out), sorted.rowOfSlot, uint32(out.Rows), r.slots / uint32(out.Rows)}
	variant := combineVariant{floatAccess(rows), floatAccess(out), 8}
	if params.slotsInSum <= 4 || rows.DType == quant.F32 {
		variant.inFlight = 4
	}
	return run(host, combineKernel, variant, threadEach(32*out.Rows*quant.CeilDiv(out.Cols, 256)), &params)
}
