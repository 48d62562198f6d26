package plan

import (
	"math"

	"aiter_go/quant"
)

// Model holds the constants of the cost model. Times are in microseconds, and sizes in kilobytes of 1,000 bytes.
// The command in ./refit fits them to timings.
type Model struct {
	// The time of one warp for a span of 32 rows: decoding, and each token.
	MMADecode, WGMMADecode, FP8Decode float64
	MMAToken, WGMMAToken, FP8Token    float64
	// What decoding takes longer with E4M3 scales, and with transposed codes that two warps read.
	E4M3Decode, TransposedDecode float64
	// What it takes longer to bring FP4 codes into the order of k.
	InOrderDecode float64
	// The share of decoding that is left with late scales.
	LateShare float64
	// The waits of a scheduler's only warp in a stage: in any case, for each row of a lane, and what TMA saves.
	StageWait, StageWaitPerLaneRow, StageWaitSavedByTMA float64
	// What a warp of experts waits longer for transposed codes that threads load.
	TransposedWait float64
	// The tensor cores' time for a span: for each sum of a thread, and for each row of a lane.
	TensorCoresPerSum, TensorCoresPerLaneRow float64
	// The time to load a kilobyte into one SM, and what a short row adds if threads load it: one of E4M3 scales, and
	// one of transposed codes.
	LoadPerKB, LoadPerScaleRow, LoadPerCodeRow float64

	// The time to read weights, in bytes at the card's peak rate for each weight.
	BytesPerWeight float64
	// A tile of this many transposed rows reads them at half the rate.
	HalfRateRows float64
	// What reading takes longer, as a share, if all SMs have one mma CTA in place of two.
	UnevenReading float64

	// The time until the first stage is there.
	StartPerWarp, StartPerKB float64
	// Resident activations: for each of the first 8 spans if loads queue behind the weights, and for each token's span.
	ResidentQueuePerSpan, ResidentPerTokenSpan float64
	// The pre-pass: its launch, its bytes at the peak rate for each value, and the share left if it overlaps.
	PrepareLaunch, PrepareBytesPerValue, OverlappedShare float64
	// Finding FP8's largest scales.
	FP8Scales float64

	// For a kilobyte of sums: adding another warp's, sending it within the cluster, and storing it.
	AddPerKB, SendPerKB, StorePerKB float64
	// A cluster's barriers, and each further wave of CTAs that have one tile.
	Cluster, Wave float64
	// Stream-K's fix-up, for a kilobyte of sums, and its loss of sharing in L2, for each stage.
	FixUpPerKB, DriftPerStage float64
	// Setting the sums of one serial part aside, beyond FixUpPerKB.
	SerialPart float64

	// Experts: sorting the slots; a persistent CTA's change of tile; each further wave of other CTAs, alone in their SM
	// or in pairs.
	Sort, RoutedTile, RoutedWave, RoutedPairedWave float64
	// Experts: what loading by threads takes longer, as a share of a stage; reading an expert again, as a share of the
	// first time; and the share of the last wave that is lost.
	RoutedThreadLoads, Reread, RaggedWave float64
}

// Cost estimates a plan's time, less what all plans share. It only has to rank them.
func (c *Model) Cost(p *Plan, problem *Problem, card *Card) float64 {
	room := float64(card.Clusters[p.Split] * p.CTAsInSM)
	tiles, weightReads := float64(p.Tiles), float64(problem.Batches)
	fill := 1.0 // the mean width of a tile, over its tokens
	if problem.Routed() {
		tokenTiles := problem.expectedTiles(p.Tokens)
		fill = problem.expectedTiles(p.Tokens/p.Widths) / (tokenTiles * float64(p.Widths))
		tiles, weightReads = tokenTiles*float64(p.RowTiles), problem.expectedExperts()
		weightReads += c.Reread * max(tokenTiles-weightReads, 0)
	}
	rounds := math.Ceil(tiles / room)
	if p.StreamK {
		rounds = tiles / float64(p.CTAs)
	} else if p.Schedule == Sorted { // the number of tiles is not certain
		rounds = max(tiles/room+c.RaggedWave, 1)
	}
	idle := 1 - tiles/(rounds*room)
	bytesPerMicrosecond := card.MemoryBytesPerSecond / 1e6

	fill += (1 - fill) / max(rounds, 1) // the CTA that ends last has had wide tiles
	multiplying := rounds * float64(p.ownStages()) * c.stage(p, problem, fill)
	reading := c.BytesPerWeight * weightReads * float64(problem.N) * float64(problem.K) / bytesPerMicrosecond
	if problem.Format.Traits().Transposed {
		runRows := p.Rows()
		if problem.Halves {
			runRows /= 2
		}
		reading *= 1 + c.HalfRateRows/float64(runRows)
	}
	if p.CTAsInSM > 1 && !p.WGMMA {
		reading *= 1 + c.UnevenReading*idle // SMs with one CTA get as much of the memory as those with two
	}
	loop := math.Cbrt(multiplying*multiplying*multiplying + reading*reading*reading) // the longer, and a little of the other
	return c.start(p, problem, rounds, bytesPerMicrosecond) + loop + c.end(p, rounds)
}

func stageKB(p *Plan, fill float64) float64 {
	bytes := float64(p.KWarps * p.Rows() * (Span/2 + Span/quant.MXBlock))
	if !p.Resident {
		bytes += fill * float64(p.XStageBytes)
	}
	return bytes / 1e3
}

// stage is the time for one stage of each CTA in an SM: that of its instructions, its tensor cores or its loads.
func (c *Model) stage(p *Plan, problem *Problem, fill float64) float64 {
	// A scheduler with few warps cannot hide their waits.
	warpsInScheduler := float64(p.RowWarps*p.KWarps*p.CTAsInSM) / 4
	waiting := c.StageWait + c.StageWaitPerLaneRow*float64(p.LaneRows)
	traits, loads := problem.Format.Traits(), c.LoadPerKB*stageKB(p, fill)
	// Batches of vectors are not fitted with TMA, and short groups with zero points cannot use it.
	usesTMA := p.MayUseTMA() && (problem.Batches == 1 || problem.M > 1) && (!traits.HasZeros || problem.GroupBlocks > 1)
	switch {
	case usesTMA:
		waiting -= c.StageWaitSavedByTMA
	case traits.Transposed && problem.Routed():
		waiting += c.TransposedWait
	case traits.Transposed:
		loads += c.LoadPerCodeRow * float64(p.KWarps*Span)
	case traits.Scales == quant.E4M3Scales:
		loads += c.LoadPerScaleRow * float64(p.Rows())
	}
	instructions := warpsInScheduler*c.span(p, problem, fill) + waiting/warpsInScheduler
	if problem.Routed() && !usesTMA {
		instructions *= 1 + c.RoutedThreadLoads
	}
	tensorCores := warpsInScheduler * (c.TensorCoresPerSum*fill*float64(p.sums()) + c.TensorCoresPerLaneRow*float64(p.LaneRows))
	if p.FP8 {
		tensorCores /= 2
	}
	return max(instructions, tensorCores, float64(p.CTAsInSM)*loads)
}

// span is the time for one warp's span. Decoding and multiplying add up: busy tensor cores leave few issue slots.
func (c *Model) span(p *Plan, problem *Problem, fill float64) float64 {
	decoding, token := c.MMADecode, c.MMAToken
	if p.FP8 {
		decoding, token = c.FP8Decode, c.FP8Token
	} else if p.WGMMA {
		decoding, token = c.WGMMADecode, c.WGMMAToken
	}
	if p.InOrder {
		decoding += c.InOrderDecode
	}
	if traits := problem.Format.Traits(); traits.Scales == quant.E4M3Scales {
		decoding += c.E4M3Decode
	} else if traits.Transposed && (p.LaneRows == 2 || problem.Halves) {
		decoding += c.TransposedDecode
	}
	if p.LateScales {
		decoding *= c.LateShare
	}
	return (decoding + token*fill*float64(max(p.Tokens, 8))) * float64(p.LaneRows) / 4
}

// start is the time until the first stage is there, and what preparing the activations adds after that.
func (c *Model) start(p *Plan, problem *Problem, rounds, bytesPerMicrosecond float64) float64 {
	total := c.StartPerWarp*float64(p.RowWarps*p.KWarps) + c.StartPerKB*stageKB(p, 1)
	spans := float64(p.ownStages() * p.KWarps)
	switch {
	case p.Resident && p.Tokens >= 16:
		total += c.ResidentQueuePerSpan * min(spans, 8)
		fallthrough
	case p.Resident:
		return total + c.ResidentPerTokenSpan*rounds*float64(p.CTAsInSM)*spans*float64(p.Tokens)
	case p.MayLoadDirectly(problem):
		return total
	case p.FP8:
		total += c.FP8Scales
	}
	allRows := problem.Batches * problem.M
	head := float64(min(allRows, p.HeadTiles*p.Tokens)*p.HeadSpans) / float64(p.Spans())
	rows := head + c.OverlappedShare*(float64(allRows)-head)
	if problem.Routed() {
		rows = problem.expectedSlots()
	}
	return total + c.PrepareLaunch + c.PrepareBytesPerValue*rows*float64(problem.K)/bytesPerMicrosecond
}

// end is the time to add up the parts of K, to store, and to go on to another tile.
func (c *Model) end(p *Plan, rounds float64) float64 {
	kilobytes, split := float64(4*p.CTAsInSM*max(p.Tokens, 8)*p.Rows())/1e3, float64(p.Split)
	total := math.Ceil(rounds) * kilobytes * (c.AddPerKB*float64(p.KWarps-1) + c.SendPerKB*(1-1/split) + c.StorePerKB/split)
	if p.Split > 1 {
		total += c.Cluster
	}
	total += math.Ceil(rounds) * float64(p.SerialParts-1) * (c.SerialPart + c.FixUpPerKB*kilobytes)
	switch {
	case p.StreamK:
		return total + c.FixUpPerKB*kilobytes*(1+max(1/rounds, 1)) + c.DriftPerStage*float64(p.Stages)
	case p.Schedule == Batched && p.Persistent():
		return total
	case p.Schedule == Batched:
		return total + c.Wave*(rounds-1)
	case p.Persistent():
		return total + c.RoutedTile*(rounds-1)
	case p.CTAsInSM > 1:
		return total + c.RoutedPairedWave*(rounds-1)
	default:
		return total + c.RoutedWave*(rounds-1)
	}
}

// Total is the cost of products that run one after another, as those of a layer of experts do, on one sorting.
func (c *Model) Total(plans []Plan, problems []Problem, card *Card) (total float64) {
	if plans[0].Schedule == Sorted {
		total = c.Sort
	}
	for i := range plans {
		total += c.Cost(&plans[i], &problems[i], card)
	}
	return total
}
