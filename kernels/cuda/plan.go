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
	maxStages           = 8
	// ownInboxBytes is the largest inbox that gets a place of its own, which saves a barrier.
	ownInboxBytes = 36 << 10
)

// problem is all that the choice of a plan depends on. Layouts and the source of the activations are left out, so
// that they cannot change the order of a sum.
type problem struct {
	m, n, k, batches    int
	format              quant.Format
	pieces, groupBlocks int
}

func problemOf(job *quant.Gemm, o operands) problem {
	return problem{job.X.Rows, job.W.Rows, job.W.K, max(job.Batches, 1), o.wFormat, o.pieces, o.groupBlocks}
}

// tiling holds the free choices of a plan: see gemm.cu.
type tiling struct {
	wgmma, resident                        bool
	tokens, rowWarps, kWarps, spans, split int
	ctasInSM                               int
	late                                   bool
	prefetch                               int
}

func (t *tiling) rows() int       { return 32 * t.rowWarps }
func (t *tiling) stageSpans() int { return t.kWarps * t.spans }
func (t *tiling) workers() int    { return 32 * t.rowWarps * t.kWarps }
func (t *tiling) threads() int    { return loaders + t.workers() }
func (t *tiling) parts() int      { return t.kWarps * t.split }

// resources are the compile-time constants that follow from a tiling.
type resources struct {
	stages, weightStageBytes, inboxBytes int
	ownInbox                             bool
	loaderRegisters, workerRegisters     int // 0: all threads have the same number
}

// plan is a tiling, laid out for one problem on one card.
type plan struct {
	tiling
	resources
	rowTiles, tokenTiles, kStages   int
	ctas, sharedBytes, scratchBytes int
}

func (p *plan) String() string {
	instruction, source := "mma", "staged"
	if p.wgmma {
		instruction = "wgmma"
	}
	if p.resident {
		source = "resident"
	}
	return fmt.Sprintf("%s %s tile=%dx%d kwarps=%d spans=%d split=%d stages=%d ctas=%d/%d scratch=%d", instruction, source,
		p.tokens, p.rows(), p.kWarps, p.spans, p.split, p.stages, p.ctas, p.ctasInSM, p.scratchBytes)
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
	scaleBytes := max(t.stageSpans()*scalesInSpan(p.format), quant.ScaleTileCols) * t.rows()
	if p.format == quant.AWQ {
		scaleBytes = 4 * t.stageSpans() / p.groupBlocks * t.rows() * 5 / 2
	}
	return quant.RoundUp(t.rows()*t.stageSpans()*span/2+scaleBytes, 128)
}

// launchRegisters is what each thread gets at launch. Each of an SM's four schedulers has a quarter of the registers.
func (t *tiling) launchRegisters() int {
	return min(registersInSM/quant.RoundUp(t.threads()*t.ctasInSM, 128)/8*8, 248)
}

// shareRegisters reports false if the workers would spill.
func (p *plan) shareRegisters(card gpu.Limits) bool {
	needed := max(p.tokens, 8) + 72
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
	out.kStages = quant.CeilDiv(p.k, t.stageSpans()*span)
	switch {
	case (t.wgmma || t.split > 1) && !isHopper(card),
		t.wgmma && (t.rowWarps%4 != 0 || t.tokens < 8),
		p.format == quant.AWQ && t.rowWarps&(t.rowWarps-1) != 0,
		t.split > out.kStages,
		!out.shareRegisters(card):
		return out, false
	}

	tiles := p.batches * out.rowTiles * out.tokenTiles
	ownStages := quant.CeilDiv(out.kStages, t.split)
	xStageBytes := t.stageSpans() * p.pieces * t.tokens * span * 2
	out.weightStageBytes = weightStageBytes(&t, p)
	out.ctas = tiles * t.split
	fixedBytes, stageBytes, usefulStages := 0, out.weightStageBytes, min(ownStages, maxStages)
	if t.resident {
		fixedBytes = ownStages * xStageBytes
	} else {
		stageBytes += xStageBytes
		out.scratchBytes = p.batches * out.tokenTiles * out.kStages * xStageBytes
	}
	if t.parts() > 1 {
		out.inboxBytes = t.parts() * t.tokens * 16 * (quant.CeilDiv(t.rows()/4, t.split) | 1)
	} else if !t.resident {
		out.ctas, usefulStages = min(tiles, card.SMs*t.ctasInSM), maxStages
	}
	if out.ownInbox = out.inboxBytes <= ownInboxBytes/t.ctasInSM; out.ownInbox {
		fixedBytes += out.inboxBytes
	}

	const barrierBytes = 16*maxStages + 8
	budget := min(card.SharedBytesPerBlock, card.SharedBytesPerSM/t.ctasInSM-reservedSharedBytes) - barrierBytes
	out.stages = min((budget-fixedBytes)/stageBytes, usefulStages)
	out.sharedBytes = max(fixedBytes+out.stages*stageBytes, out.inboxBytes) + barrierBytes
	return out, out.stages >= min(usefulStages, 3) && out.inboxBytes <= budget
}
