package cuda

import (
	"math"

	"aiter_go/quant"
)

// cost estimates a plan's time in microseconds, less what all plans share. It only has to rank them.
//
// The constants are a least-squares fit to 4,500 timings of forced plans on an H100 and an H200, at M from 1 to 4096.
// Among those timings, the plan that it ranked first was on average 1% slower than the best.
func cost(p *plan, problem *problem, card *card) float64 {
	room := card.clusters[p.split] * p.ctasInSM
	rounds := float64(quant.CeilDiv(p.tiles, room))
	idle := 1 - float64(p.tiles)/(rounds*float64(room))
	if p.relay {
		rounds = float64(p.tiles) / float64(p.ctas)
	}
	bytesPerMicrosecond := card.MemoryBytesPerSecond / 1e6

	multiplying := rounds * float64(p.ownStages()) * stageCost(p, problem)
	reading := 0.51 * float64(problem.batches) * float64(problem.n) * float64(problem.k) / bytesPerMicrosecond
	if problem.format == quant.AWQ {
		reading *= 1 + 48/float64(p.rows()) // narrow tiles read short runs
	}
	if p.ctasInSM > 1 && !p.wgmma {
		reading *= 1 + 0.6*idle // SMs with one CTA get as much of the memory as those with two
	}
	loop := math.Cbrt(math.Pow(multiplying, 3) + math.Pow(reading, 3)) // the longer one, and a little of the other
	return startCost(p, problem, rounds, bytesPerMicrosecond) + loop + endCost(p, rounds)
}

func stageKilobytes(p *plan) float64 {
	bytes := p.kWarps * p.rows() * 68
	if !p.resident {
		bytes += p.xStageBytes
	}
	return float64(bytes) / 1e3
}

// stageCost is the time for one stage of each CTA in an SM: that of its instructions, its tensor cores or its loads.
func stageCost(p *plan, problem *problem) float64 {
	// A scheduler with few warps cannot hide their waits.
	warpsInScheduler := float64(p.rowWarps*p.kWarps*p.ctasInSM) / 4
	waiting := 0.107 + 0.012*float64(p.laneRows)
	if p.mappable() {
		waiting -= 0.036
	}
	tensorCores := 0.00478 * warpsInScheduler * float64(p.sums()*problem.pieces)
	if p.fp8 {
		tensorCores /= 2
	}
	loading := 0.011 * float64(p.ctasInSM) * stageKilobytes(p)
	return max(warpsInScheduler*spanCost(p, problem)+waiting/warpsInScheduler, tensorCores, loading)
}

// spanCost is the time for one warp's span. Decoding and multiplying add up: busy tensor cores leave few issue slots.
func spanCost(p *plan, problem *problem) float64 {
	decoding, token := 0.221, 0.00608
	if p.fp8 {
		decoding, token = 0.19, 0.00181
	} else if p.wgmma {
		decoding, token = 0.264, 0.00264
	}
	if problem.format == quant.NVFP4 {
		decoding += 0.034
	} else if problem.format == quant.AWQ && p.laneRows == 2 {
		decoding += 0.035
	}
	return (decoding + token*float64(max(p.tokens, 8)*problem.pieces)) * float64(p.laneRows) / 4
}

// startCost is the time until the first stage is there, and what staging adds after that.
func startCost(p *plan, problem *problem, rounds, bytesPerMicrosecond float64) float64 {
	total := 0.018*float64(p.rowWarps*p.kWarps) + 0.0128*stageKilobytes(p)
	spans := float64(p.ownStages() * p.kWarps)
	switch {
	case p.resident && p.tokens >= 16:
		total += 0.031 * min(spans, 8) // later loads queue behind the weights
		fallthrough
	case p.resident:
		return total + 0.0067*rounds*float64(p.ctasInSM)*spans*float64(p.tokens*problem.pieces)
	case p.fp8:
		total += 1.5 // finding the largest scales
	}
	head := float64(min(problem.m, p.headTiles*p.tokens)*p.headSpans) / float64(p.spans())
	return total + 1.24 + 3.2*(head+0.4*(float64(problem.m)-head))*float64(problem.k)/bytesPerMicrosecond
}

// endCost is the time to add up the parts of K and to store.
func endCost(p *plan, rounds float64) float64 {
	kilobytes, split := float64(4*p.ctasInSM*max(p.tokens, 8)*p.rows())/1e3, float64(p.split)
	total := math.Ceil(rounds) * kilobytes * (0.0136*float64(p.kWarps-1) + 0.042*(1-1/split) + 0.0044/split)
	if p.split > 1 {
		total += 0.3
	}
	if p.relay {
		total += 0.024*kilobytes*(1+max(1/rounds, 1)) + 0.036*float64(p.stages)
	} else if !p.persistent() {
		total += 2.3 * (rounds - 1)
	}
	return total
}
