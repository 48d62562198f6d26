package cuda

import (
	"math"

	"aiter_go/quant"
)

// cost estimates a plan's time in microseconds, less what all plans share. It only has to rank them.
//
// The constants are a least-squares fit to 3,700 timings of forced plans on an H100 and an H200, at M from 1 to 4096.
// Among those timings, the plan that it ranked first was on average 3% slower than the best.
func cost(p *plan, problem *problem, card *card) float64 {
	rounds := float64(quant.CeilDiv(p.tiles, card.clusters[p.split]*p.ctasInSM))
	if p.relay {
		rounds = float64(p.tiles) / float64(p.ctas)
	}
	bytesPerMicrosecond := card.MemoryBytesPerSecond / 1e6

	// A scheduler with few warps cannot hide their waits.
	warpsInScheduler := float64(p.rowWarps*p.kWarps*p.ctasInSM) / 4
	waiting := (0.066 + 0.014*float64(p.laneRows)) / warpsInScheduler
	multiplying := rounds * float64(p.ownStages()) * (warpsInScheduler*spanCost(p, problem) + waiting)
	reading := 0.59 * float64(problem.batches) * float64(problem.n) * float64(problem.k) / bytesPerMicrosecond
	if problem.format == quant.AWQ {
		reading *= 1 + 24/float64(p.rows()) // narrow tiles read short runs
	}
	loop := math.Cbrt(math.Pow(multiplying, 3) + math.Pow(reading, 3)) // the longer one, and a little of the other
	return startCost(p, problem, rounds, bytesPerMicrosecond) + loop + endCost(p, rounds)
}

// spanCost is the time for one warp's span. Decoding and multiplying add up: busy tensor cores leave few issue slots.
func spanCost(p *plan, problem *problem) float64 {
	decoding, token := 0.172, 0.0063
	if p.fp8 {
		decoding, token = 0.147, 0.002
	} else if p.wgmma {
		decoding, token = 0.208, 0.00314
	}
	if problem.format == quant.NVFP4 {
		decoding += 0.037
	}
	fourRows := decoding + token*float64(max(p.tokens, 8)*problem.pieces)
	if p.laneRows == 2 && problem.format == quant.AWQ {
		return fourRows/2 + 0.03
	} else if p.laneRows == 2 {
		return fourRows/2 + 0.007
	}
	return fourRows
}

// startCost is the time until the activations are ready.
func startCost(p *plan, problem *problem, rounds, bytesPerMicrosecond float64) float64 {
	total := 0.018 * float64(p.rowWarps*p.kWarps)
	spans := float64(p.ownStages() * p.kWarps)
	switch {
	case p.resident && p.tokens >= 16:
		total += 0.047 * min(spans, 8) // later loads queue behind the weights
		fallthrough
	case p.resident:
		return total + 0.0048*rounds*float64(p.ctasInSM)*spans*float64(p.tokens*problem.pieces)
	case p.fp8:
		total += 2 // finding the largest scales
	}
	return total + 1.2 + 6.7*float64(problem.m)*float64(problem.k)/bytesPerMicrosecond
}

// endCost is the time to add up the parts of K and to store.
func endCost(p *plan, rounds float64) float64 {
	kilobytes, split := float64(4*p.ctasInSM*max(p.tokens, 8)*p.rows())/1e3, float64(p.split)
	total := math.Ceil(rounds) * kilobytes * (0.016*float64(p.kWarps-1) + 0.036*(1-1/split) + 0.007/split)
	if p.split > 1 {
		total += 0.2 + 0.01*split
	}
	if p.relay {
		total += 0.029*kilobytes*(1+max(1/rounds, 1)) + 0.03*float64(p.stages)
	} else if !p.persistent() {
		total += 1.25 * (rounds - 1)
	}
	return total
}
