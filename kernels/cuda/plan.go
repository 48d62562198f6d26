package cuda

import (
	"fmt"

	"aiter_go/gpu"
	"aiter_go/quant"
)

const (
	maxGridSide = 65535 // along y and z
	// reservedSharedBytes of an SM's shared memory go to the system for each CTA.
	reservedSharedBytes = 1024
	maxSlots            = 8
	barrierBytes        = 16*maxSlots + 8
	// ownInboxBytes is the largest inbox that gets a place of its own, which saves a barrier.
	ownInboxBytes = 36 << 10
)

// problem is all that the choice of a plan depends on. Layouts and the source of the activations are left out, so
// that they cannot change the order of a sum.
type problem struct {
	m, n, k, batches    int
	format              quant.Format
	pieces, groupBlocks int
	mayUseFP8           bool
}

func problemOf(job *quant.Gemm, o operands) problem {
	mayUseFP8 := job.Precision == quant.FP8 && (job.QuantizeX || job.X.Format == quant.MXFP4)
	return problem{job.X.Rows, job.W.Rows, job.W.K, max(job.Batches, 1), o.wFormat, o.pieces, o.groupBlocks, mayUseFP8}
}

// resources are the compile-time constants that follow from a tiling.
type resources struct {
	weightStageBytes, inboxBytes     int
	ownInbox                         bool
	carriedInRegisters               int
	loaderRegisters, workerRegisters int // 0: all threads have the same number
}

// plan is a tiling, laid out for one problem on one card.
type plan struct {
	tiling
	resources
	order
	rowTiles, tokenTiles, tiles, relayedTiles   int
	stages, slots                               int // along K, and in the ring
	ctas, sharedBytes, stagedBytes, xStageBytes int
}

func (p *plan) String() string {
	return fmt.Sprintf("%v slots=%d ctas=%d scratch=%d", p.tiling, p.slots, p.ctas, p.scratch().bytes)
}

// spans along K, as padded to whole stages.
func (p *plan) spans() int { return p.stages * p.kWarps }

// ownStages is the most stages of a tile that one CTA has.
func (p *plan) ownStages() int { return quant.CeilDiv(p.stages, p.split) }

// prefetchSpans is how much of its weights a CTA asks L2 for before the kernel ahead of it has ended. More than this
// held up the loads of the activations on an H100.
func (p *plan) prefetchSpans() int {
	bytes := 16 << 10
	if p.tokens == 1 {
		bytes = 64 << 10
	} else if p.resident {
		bytes = 40 << 10
	}
	return quant.CeilDiv(bytes, p.rows()*span/2)
}

// scratchLayout holds the offsets of what follows the staged activations in the scratch, and its size.
type scratchLayout struct{ relayedSums, relayFlags, stagingCounts, tokenFactors, rowScales, bytes int }

func (p *plan) scratch() (s scratchLayout) {
	s.relayedSums, s.relayFlags, s.tokenFactors = p.stagedBytes, p.stagedBytes, p.stagedBytes
	if p.relay {
		s.relayFlags += 4 * p.ctas * p.tokens * p.rows()
		s.tokenFactors = s.relayFlags + 4*p.ctas*p.rowWarps
	}
	s.stagingCounts = s.tokenFactors
	if p.mayOverlap() {
		s.tokenFactors += 4 * (1 + p.tokenTiles*quant.CeilDiv(p.stages, chunkSpans))
	}
	s.rowScales, s.bytes = s.tokenFactors, s.tokenFactors
	if p.fp8 {
		s.rowScales += 2 * p.tokenTiles * p.tokens
		s.bytes = s.rowScales + p.rowTiles*p.rows()
	}
	return s
}

func isHopper(card gpu.Limits) bool { return card.Major == 9 }

func scalesInSpan(format quant.Format) int {
	if format == quant.NVFP4 {
		return span / quant.NVBlock
	}
	return span / quant.MXBlock
}

// layOut reports false if the tiling does not fit the problem or the card.
func layOut(t tiling, p *problem, card gpu.Limits) (plan, bool) {
	out := plan{tiling: t, resources: resourcesOf(&t, p)}
	out.rowTiles, out.tokenTiles = quant.CeilDiv(p.n, t.rows()), quant.CeilDiv(p.m, t.tokens)
	out.tiles, out.stages = p.batches*out.rowTiles*out.tokenTiles, quant.CeilDiv(p.k, t.kWarps*span)
	switch {
	case (t.wgmma || t.split > 1 || out.workerRegisters > 0) && !isHopper(card),
		p.format == quant.AWQ && t.rowWarps&(t.rowWarps-1) != 0,
		t.fp8 && !p.mayUseFP8,
		p.pieces > 1 && t.sums() > 64, // would spill
		t.split > out.stages,
		!t.persistent() && max(out.rowTiles, p.batches) > maxGridSide:
		return out, false
	}

	switch {
	case t.relay:
		out.ctas = min(out.tiles*out.stages, card.SMs*t.ctasInSM)
		// With one full wave among them, no tile has more than two parts.
		out.relayedTiles = min(out.tiles, out.tiles%out.ctas+out.ctas)
	case t.persistent():
		out.ctas = min(out.tiles, card.SMs*t.ctasInSM)
		if t.mayOverlap() { // as many waves, of which the first needs fewer tokens
			out.ctas = quant.CeilDiv(out.tiles, quant.CeilDiv(out.tiles, out.ctas))
		}
	default:
		out.ctas = out.tiles * t.split
	}
	out.order = orderOf(&out, p.n)
	return out, out.fitMemory(p, card)
}

func resourcesOf(t *tiling, p *problem) (r resources) {
	scaleBytes := max(t.kWarps*scalesInSpan(p.format), quant.ScaleTileCols) * t.rows() // enough for any layout
	if p.format == quant.AWQ {
		scaleBytes = 4 * t.kWarps / p.groupBlocks * t.rows() * 5 / 2
	}
	if t.mappable() {
		scaleBytes = 16 * t.rows() // also keeps each slot at a multiple of 1024 bytes, which a swizzled box needs
	}
	r.weightStageBytes = quant.RoundUp(t.rows()*t.kWarps*span/2+scaleBytes, 128)
	r.carriedInRegisters = t.vectorsCarriedInRegisters()
	turns := t.rowWarps * min(t.tokens, t.sums()/4) // see results.cuh
	r.inboxBytes = (turns*(t.kWarps-1) + quant.CeilDiv(turns, t.split)*(t.split-1)) * 32 * 16
	r.ownInbox = r.inboxBytes <= ownInboxBytes/t.ctasInSM
	r.loaderRegisters, r.workerRegisters = t.registers()
	return r
}

// fitMemory gives the ring as many slots as fit beside the rest of gemm.cu's shared memory.
func (p *plan) fitMemory(problem *problem, card gpu.Limits) bool {
	xStageBytes := p.kWarps * problem.pieces * p.tokens * span * 2
	fixedBytes, slotBytes := 0, p.weightStageBytes
	if p.fp8 {
		xStageBytes /= 2
		fixedBytes = p.workers() * (p.sums()*2 - 16*p.carriedInRegisters) // see carry.cuh
	}
	p.xStageBytes = xStageBytes
	if p.resident {
		fixedBytes += p.ownStages() * xStageBytes
	} else {
		slotBytes += xStageBytes
		p.stagedBytes = problem.batches * p.tokenTiles * p.stages * xStageBytes
	}
	if p.ownInbox {
		fixedBytes += p.inboxBytes
	}

	usefulSlots, leastSlots := min(p.ownStages(), maxSlots), 2
	if p.persistent() {
		usefulSlots = maxSlots
	}
	if isHopper(card) {
		leastSlots = 3
	}
	budget := min(card.SharedBytesPerBlock, card.SharedBytesPerSM/p.ctasInSM-reservedSharedBytes) - barrierBytes
	p.slots = min((budget-fixedBytes)/slotBytes, usefulSlots)
	// A CTA asks for enough to keep more than ctasInSM out of an SM. After a dependent launch they would crowd into
	// the SMs that come free first.
	p.sharedBytes = max(fixedBytes+p.slots*slotBytes, p.inboxBytes, card.SharedBytesPerSM/(p.ctasInSM+1)) + barrierBytes
	return p.slots >= min(usefulSlots, leastSlots) && p.inboxBytes <= budget
}
