package cuda

import (
	"fmt"

	"aiter_go/gpu"
	"aiter_go/quant"
)

const (
	span    = 128 // consecutive k that a warp multiplies in one go
	loaders = 128 // threads

	registersInSM = 65536
	// reservedSharedBytes of an SM's shared memory go to the system for each CTA.
	reservedSharedBytes = 1024
	maxGridSide         = 65535 // along y and z
	maxSlots            = 8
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

// tiling holds the free choices of a plan: see gemm.cu.
type tiling struct {
	wgmma, fp8, resident            bool
	tokens, rowWarps, kWarps, split int
	ctasInSM                        int
	prefetch                        int
}

func (t *tiling) rows() int    { return 32 * t.rowWarps }
func (t *tiling) workers() int { return 32 * t.rowWarps * t.kWarps }
func (t *tiling) threads() int { return loaders + t.workers() }
func (t *tiling) parts() int   { return t.kWarps * t.split }

// persistent CTAs loop over tiles. Others have one each, in a grid of [token tile and rank, row tile, batch].
func (t *tiling) persistent() bool { return t.parts() == 1 && !t.resident }

// resources are the compile-time constants that follow from a tiling.
type resources struct {
	weightStageBytes, inboxBytes     int
	ownInbox                         bool
	loaderRegisters, workerRegisters int // 0: all threads have the same number
}

// plan is a tiling, laid out for one problem on one card.
type plan struct {
	tiling
	resources
	rowTiles, tokenTiles, stages, slots int
	ctas, sharedBytes, stagedBytes      int
}

// scratchBytes holds the staged activations, and for FP8 a factor for each token and a scale for each row.
func (p *plan) scratchBytes() int {
	if p.fp8 {
		return p.stagedBytes + 4*p.tokenTiles*p.tokens + p.rowTiles*p.rows()
	}
	return p.stagedBytes
}

const tilingFormat = "%s %s tile=%dx%d kwarps=%d split=%d persm=%d pf=%d"

func (t tiling) String() string {
	instruction, source := "mma", "staged"
	if t.fp8 {
		instruction = "wgmma-fp8"
	} else if t.wgmma {
		instruction = "wgmma"
	}
	if t.resident {
		source = "resident"
	}
	return fmt.Sprintf(tilingFormat, instruction, source, t.tokens, t.rows(), t.kWarps, t.split, t.ctasInSM, t.prefetch)
}

func (p *plan) String() string {
	return fmt.Sprintf("%v slots=%d ctas=%d scratch=%d", p.tiling, p.slots, p.ctas, p.scratchBytes())
}

func isHopper(card gpu.Limits) bool { return card.Major == 9 }

func scalesInSpan(format quant.Format) int {
	if format == quant.NVFP4 {
		return span / quant.NVBlock
	}
	return span / quant.MXBlock
}

// weightStageBytes holds a stage of weights in any layout.
func weightStageBytes(t *tiling, p *problem) int {
	scaleBytes := max(t.kWarps*scalesInSpan(p.format), quant.ScaleTileCols) * t.rows()
	if p.format == quant.AWQ {
		scaleBytes = 4 * t.kWarps / p.groupBlocks * t.rows() * 5 / 2
	}
	return quant.RoundUp(t.rows()*t.kWarps*span/2+scaleBytes, 128)
}

// launchRegisters is what each thread gets at launch. Each of an SM's four schedulers has a quarter of the registers.
func (t *tiling) launchRegisters() int {
	return min(registersInSM/quant.RoundUp(t.threads()*t.ctasInSM, 128)/8*8, 248)
}

// shareRegisters reports false if the workers would spill.
func (p *plan) shareRegisters(card gpu.Limits) bool {
	needed := max(p.tokens, 8) + 64
	if p.wgmma {
		needed += 8
	}
	if p.launchRegisters() >= needed {
		return true
	}
	if !isHopper(card) || p.workers()%128 != 0 {
		return false
	}
	for _, p.loaderRegisters = range []int{56, 48, 40} {
		p.workerRegisters = min((p.launchRegisters()*p.threads()-p.loaderRegisters*loaders)/p.workers()/8*8, 248)
		if p.workerRegisters >= needed {
			return true
		}
	}
	return false
}

// layOut reports false if the tiling is illegal or does not fit the card.
func layOut(t tiling, p *problem, card gpu.Limits) (plan, bool) {
	out := plan{tiling: t}
	out.rowTiles, out.tokenTiles = quant.CeilDiv(p.n, t.rows()), quant.CeilDiv(p.m, t.tokens)
	out.stages = quant.CeilDiv(p.k, t.kWarps*span)
	switch {
	case (t.wgmma || t.split > 1) && !isHopper(card),
		t.wgmma && (t.rowWarps%4 != 0 || t.tokens < 8),
		p.format == quant.AWQ && t.rowWarps&(t.rowWarps-1) != 0,
		t.fp8 && (!p.mayUseFP8 || t.resident),
		t.split > out.stages,
		!t.persistent() && max(out.rowTiles, p.batches) > maxGridSide,
		!out.shareRegisters(card):
		return out, false
	}

	tiles := p.batches * out.rowTiles * out.tokenTiles
	ownStages := quant.CeilDiv(out.stages, t.split)
	xStageBytes := t.kWarps * p.pieces * t.tokens * span * 2
	fixedBytes := 0
	if t.fp8 {
		xStageBytes /= 2
		fixedBytes = t.workers() * t.tokens * 2 // see carry.cuh
	}
	out.weightStageBytes = weightStageBytes(&t, p)
	out.ctas = tiles * t.split
	stageBytes, usefulSlots := out.weightStageBytes, min(ownStages, maxSlots)
	if t.resident {
		fixedBytes = ownStages * xStageBytes
	} else {
		stageBytes += xStageBytes
		out.stagedBytes = p.batches * out.tokenTiles * out.stages * xStageBytes
	}
	if t.parts() > 1 {
		turns := t.rowWarps * min(t.tokens, quant.RoundUp(t.tokens, 8)/4) // see results.cuh
		out.inboxBytes = (turns*(t.kWarps-1) + quant.CeilDiv(turns, t.split)*(t.split-1)) * 32 * 16
	} else if t.persistent() {
		out.ctas, usefulSlots = min(tiles, card.SMs*t.ctasInSM), maxSlots
	}
	if out.ownInbox = out.inboxBytes <= ownInboxBytes/t.ctasInSM; out.ownInbox {
		fixedBytes += out.inboxBytes
	}

	const barrierBytes = 16*maxSlots + 8
	budget := min(card.SharedBytesPerBlock, card.SharedBytesPerSM/t.ctasInSM-reservedSharedBytes) - barrierBytes
	out.slots = min((budget-fixedBytes)/stageBytes, usefulSlots)
	out.sharedBytes = max(fixedBytes+out.slots*stageBytes, out.inboxBytes) + barrierBytes
	return out, out.slots >= min(usefulSlots, 3) && out.inboxBytes <= budget
}
