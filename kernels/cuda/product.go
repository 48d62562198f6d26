package cuda

import (
	"math"

	"aiter_go/kernels/cuda/plan"
)

// product is Product of gemm/product.cuh.
type product struct {
	x, w                                         operand
	bias, out                                    matrix
	global, prepared, tokenFactors, rowScales    uintptr
	partialSums, partialFlags, overlapCounts     uintptr
	groupStrideBytes                             groupStrides
	alpha, beta                                  float32
	batches, rowTiles, tokenTiles, stages, spans uint32
	streamedTiles, runStages, longRuns, counters uint32
	headTiles, headSpans                         uint32
	firstRasterGroup, rasterGroup                uint32
	buffers, prefetchSpans, globalRun, globals   uint32
	globalStride                                 int
	gate                                         struct{ limit, alpha float32 }

	routing                          routing
	sorted                           sortedSlots
	slotsInXRow, expertRows, expertK uint32
}

func (params *product) describe(t *task) {
	params.x, params.w = operandOf(&t.X), operandOf(&t.W)
	params.bias, params.out, params.groupStrideBytes = matrixOf(&t.Bias), matrixOf(&t.Out), t.strides
	params.alpha, params.beta, params.batches = t.Alpha, t.Beta, uint32(max(t.Batches, 1))
	params.global, params.globalStride = address(t.Global.Data), t.Global.ColStride
	params.globalRun, params.globals = 1, uint32(t.Global.Cols)
	if t.Global.Cols > 1 && t.Global.Cols != t.W.Rows {
		params.globalRun = uint32(t.Gate.Pairing.Run(t.W.Rows))
	}
	params.gate.limit, params.gate.alpha = float32(math.Inf(1)), t.Gate.Alpha
	if t.Gate.Limit > 0 {
		params.gate.limit = t.Gate.Limit
	}
	if t.stack != nil {
		rows, k := t.stack.Origin(1)
		params.expertRows, params.expertK = uint32(rows), uint32(k)
	} else if t.Batches > 1 {
		params.expertRows = uint32(t.W.Rows)
	}
	if t.XFactors.Present() {
		params.routing.weights = matrixOf(&t.XFactors)
	}
}

// follow tells the kernels their plan.
func (params *product) follow(p *plan.Plan, d delivery) {
	params.rowTiles, params.tokenTiles = uint32(p.RowTiles), uint32(p.TokenTiles)
	params.stages, params.spans = uint32(p.Stages), uint32(p.Spans())
	params.buffers, params.prefetchSpans = uint32(p.Buffers), uint32(p.PrefetchSpans())
	params.firstRasterGroup, params.rasterGroup = uint32(p.FirstRasterGroup), uint32(p.RasterGroup)
	params.headTiles, params.headSpans = uint32(p.AllTokenTiles()), params.spans
	if d.overlapped {
		params.headTiles, params.headSpans = uint32(p.HeadTiles), uint32(p.HeadSpans)
	}
	streamedStages := p.StreamedTiles * p.Stages
	params.streamedTiles = uint32(p.StreamedTiles)
	params.runStages, params.longRuns = uint32(streamedStages/p.CTAs), uint32(streamedStages%p.CTAs)
}

// useScratch tells them where the pre-pass leaves its results.
func (params *product) useScratch(layout plan.Scratch, scratch uintptr) {
	at := func(offset int) uintptr { return scratch + uintptr(offset) }
	params.prepared, params.partialSums, params.partialFlags = scratch, at(layout.PartialSums), at(layout.PartialFlags)
	params.tokenFactors, params.rowScales = at(layout.TokenFactors), at(layout.RowScales)
	params.overlapCounts, params.counters = at(layout.OverlapCounts), uint32(layout.TokenFactors-layout.PartialFlags)/4
}
