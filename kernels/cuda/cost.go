package cuda

import (
	"math"

	"aiter_go/quant"
)

// cost estimates a plan's time in microseconds, less what all plans share. It only has to rank them.
//
// The constants are a least-squares fit to 2,900 timings of forced plans on an H100 and an H200, at M from 1 to 1024.
// Among those timings, the plan that it ranked first was on average 3% slower than the best.
func cost(p *plan, problem *problem, card *card) float64 {
	together := float64(p.ctasInSM)
	rounds := float64(quant.CeilDiv(p.tiles, card.clusters[p.split]*p.ctasInSM))
	if p.relay {
		rounds = float64(p.tiles) / float64(p.ctas)
	}
	tilesInSM, stages := rounds*together, float64(p.ownStages())
	bytesPerMicrosecond := card.MemoryBytesPerSecond / 1e6

	// A scheduler with few warps cannot hide their waits.
	warpsInScheduler := float64(p.rowWarps*p.kWarps) * together / 4
	multiplying := rounds * stages * (warpsInScheduler*spanCost(p, problem) + 0.13/warpsInScheduler)
	reading := float64(problem.batches) * float64(problem.n) * float64(problem.k) * 0.6 / bytesPerMicrosecond
	if problem.format == quant.AWQ {
		reading *= 1 + 0.8/float64(p.rowWarps) // narrow tiles read short runs
	}
	total := math.Cbrt(math.Pow(multiplying, 3) + math.Pow(reading, 3)) // the longer one, and a little of the other

	if p.resident {
		total += 0.005 * tilesInSM * stages * float64(p.kWarps*p.tokens*problem.pieces)
	} else {
		total += 1.06 + 6.5*float64(problem.m)*float64(problem.k)/bytesPerMicrosecond
	}
	if p.fp8 {
		total += 2 // finding the largest scales
	}

	sumKilobytes := float64(max(p.tokens, 8)*p.rows()*4) / 1e3
	total += tilesInSM * sumKilobytes * (0.024*float64(p.kWarps-1) + 0.041*(1-1/float64(p.split)))
	if p.split > 1 {
		total += 0.18
	}
	if p.relay {
		total += 0.028 * together * sumKilobytes * (1 + max(1/rounds, 1))
	} else if !p.persistent() {
		total += 0.96 * (rounds - 1)
	}
	return total
}

// spanCost is the time for one warp's span. Decoding and multiplying add up: the tensor cores use most issue slots.
func spanCost(p *plan, problem *problem) float64 {
	decoding, token := 0.177, 0.0063
	if p.fp8 {
		decoding, token = 0.17, 0.0018
	} else if p.wgmma {
		decoding, token = 0.231, 0.003
	}
	if problem.format == quant.NVFP4 {
		decoding += 0.044
	}
	return decoding + token*float64(max(p.tokens, 8)*problem.pieces)
}
