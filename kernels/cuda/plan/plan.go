package plan

import (
	"fmt"

	"aiter_go/quant"
)

const (
	maxGridSide = 65535 // along y and z
	// reservedSharedBytes of an SM's shared memory go to the system for each CTA.
	reservedSharedBytes = 1024
	barrierBytes        = 16*MaxBuffers + 16
	// ownSplitKBytes of partial sums or fewer get a place of their own, which saves a barrier.
	ownSplitKBytes = 36 << 10
	// MostSortedExperts is how many counts the sorting kernel has room for.
	MostSortedExperts = 4096
)

// Schedule says what a tile of tokens is: see token_tile.cuh.
type Schedule int

// The schedules.
const (
	Batched Schedule = iota
	Sorted
	PerSlot
)

// Resources are the compile-time constants that follow from a tiling and a problem.
type Resources struct {
	Schedule                             Schedule
	WeightStageBytes, SplitKBytes        int
	OwnSplitKSpace, OrderedSplitK        bool
	KInOrder                             bool // see activations/layout.cuh
	LateScales                           bool // see late_scales.cuh
	Widths                               int  // that a tile of tokens can have: see tiling.cuh
	PromotedInRegisters, SerialParts     int
	ProducerRegisters, ConsumerRegisters int // 0: all threads have the same number
}

// Plan is a tiling, laid out for one problem on one card. For experts, it has the tiles of the worst routing.
type Plan struct {
	Tiling
	Resources
	Order
	RowTiles, TokenTiles, Tiles, StreamedTiles    int
	Stages, Buffers                               int // along K, and in the ring
	CTAs, SharedBytes, PreparedBytes, XStageBytes int
}

func (p *Plan) String() string {
	text := fmt.Sprintf("%v buffers=%d ctas=%d scratch=%d", p.Tiling, p.Buffers, p.CTAs, p.Scratch().Bytes)
	if p.SerialParts > 1 {
		text += fmt.Sprintf(" serial=%d", p.SerialParts)
	}
	return text
}

// Spans along K, as padded to whole stages.
func (p *Plan) Spans() int { return p.Stages * p.KWarps }

// AllTokenTiles are those of all batches.
func (p *Plan) AllTokenTiles() int { return p.Tiles / p.RowTiles }

// ownStages is the most stages of a tile that one CTA has.
func (p *Plan) ownStages() int { return quant.CeilDiv(p.Stages, p.Split) }

// MayLoadDirectly says that a tensor map may copy X as it lies. Stream-K needs the pre-pass to clear its flags.
func (p *Plan) MayLoadDirectly(problem *Problem) bool {
	return problem.DirectX && p.KInOrder && p.MayUseTMA() && !p.StreamK
}

// HasPrePass is false if the activations are resident, or if they are loaded directly and PreparedBytes was cleared.
func (p *Plan) HasPrePass() bool { return p.PreparedBytes > 0 }

// MayOverlap says that the activations may be prepared during the product: see overlap.cuh. Other tilings have no
// registers or issue slots to spare.
func (p *Plan) MayOverlap() bool {
	return p.Schedule == Batched && p.Persistent() && !p.FP8 && !p.InOrder &&
		p.Tokens >= 128 && p.RowWarps == 8 && p.LaneRows == 2
}

// PrefetchSpans is how much of its weights a CTA asks L2 for before the kernel ahead of it has ended. More than this
// held up the loads of the activations on an H100.
func (p *Plan) PrefetchSpans() int {
	bytes := 16 << 10
	if p.Tokens == 1 {
		bytes = 64 << 10
	} else if p.Resident {
		bytes = 40 << 10
	}
	return quant.CeilDiv(bytes, p.Rows()*Span/2)
}

// Grid is the shape of the launch, in CTAs: see TileCoord in scheduler.cuh.
func (p *Plan) Grid() [3]int {
	switch {
	case p.Persistent():
		return [3]int{p.CTAs}
	case p.Schedule == Batched:
		return [3]int{p.TokenTiles * p.Split, p.RowTiles, p.Tiles / (p.TokenTiles * p.RowTiles)}
	default:
		return [3]int{p.Split, p.RowTiles, p.TokenTiles}
	}
}

// Scratch holds the offsets of what follows the prepared activations in the scratch, and its size.
type Scratch struct{ PartialSums, PartialFlags, OverlapCounts, TokenFactors, RowScales, Bytes int }

// Scratch lays out the scratch.
func (p *Plan) Scratch() (s Scratch) {
	s.PartialSums, s.PartialFlags, s.TokenFactors = p.PreparedBytes, p.PreparedBytes, p.PreparedBytes
	if p.StreamK || p.SerialParts > 1 {
		s.PartialFlags += 4 * p.CTAs * p.Tokens * p.Rows()
		s.TokenFactors = s.PartialFlags + 4*p.CTAs*p.RowWarps
	}
	s.OverlapCounts = s.TokenFactors
	if p.MayOverlap() && p.HasPrePass() {
		s.TokenFactors += 4 * (1 + p.AllTokenTiles()*quant.CeilDiv(p.Stages, PanelSpans))
	}
	s.RowScales, s.Bytes = s.TokenFactors, s.TokenFactors
	if p.FP8 {
		s.RowScales += 2 * p.TokenTiles * p.Tokens
		s.Bytes = s.RowScales + p.RowTiles*p.Rows()
	}
	return s
}

// LayOut reports false if the tiling does not fit the problem or the card.
func LayOut(t Tiling, p *Problem, card *Card) (Plan, bool) {
	if !p.Invariant.admits(&t) {
		return Plan{}, false
	}
	out := Plan{Tiling: t, Resources: resourcesOf(&t, p, card)}
	out.RowTiles, out.TokenTiles = quant.CeilDiv(p.N, t.Rows()), quant.CeilDiv(p.M, t.Tokens)
	if p.Routed() {
		out.TokenTiles = p.mostTiles(t.Tokens)
	}
	out.Tiles, out.Stages = p.Batches*out.RowTiles*out.TokenTiles, quant.CeilDiv(p.K, t.KWarps*Span)
	grid := out.Grid()
	switch {
	case (t.WGMMA || t.Split > 1 || out.ConsumerRegisters > 0) && !card.Hopper,
		p.Format.Traits().Transposed && t.RowWarps&(t.RowWarps-1) != 0, // its swizzle needs a power of two
		t.FP8 && !p.MayUseFP8,
		t.InOrder && !(p.DirectX && p.Format.Traits().FP4),
		p.Halves && t.Rows() < 64,
		p.Routed() && (t.StreamK || t.FP8),
		out.Schedule == Sorted && p.Experts > MostSortedExperts,
		max(t.Split, out.SerialParts) > out.Stages,
		max(grid[1], grid[2]) > maxGridSide:
		return out, false
	}

	switch {
	case t.StreamK:
		out.CTAs = min(out.Tiles*out.Stages, card.SMs*t.CTAsInSM)
		// With one full wave among them, no tile has more than two parts.
		out.StreamedTiles = min(out.Tiles, out.Tiles%out.CTAs+out.CTAs)
	case t.Persistent():
		out.CTAs = min(out.Tiles, card.SMs*t.CTAsInSM)
		if out.MayOverlap() { // as many waves, of which the first needs fewer tokens
			out.CTAs = quant.CeilDiv(out.Tiles, quant.CeilDiv(out.Tiles, out.CTAs))
		}
	default:
		out.CTAs = out.Tiles * t.Split
	}
	out.Order = orderOf(&out, p.N)
	return out, out.fitMemory(p, card)
}

// scaleBytes is the room for a stage's scales and zero points, in any layout.
func scaleBytes(t *Tiling, p *Problem) int {
	switch {
	case t.MayUseTMA():
		return 16 * t.Rows() // also keeps each buffer at a multiple of 1024 bytes, which a swizzled box needs
	case p.Format.Traits().HasZeros:
		return 4 * t.KWarps / p.GroupBlocks * t.Rows() * 5 / 2
	case p.HasScaleWindows():
		return (t.KWarps*ScalesInSpan(p.Format) + 4) * t.Rows()
	default:
		return max(t.KWarps*ScalesInSpan(p.Format), quant.ScaleTileCols) * t.Rows()
	}
}

func resourcesOf(t *Tiling, p *Problem, card *Card) (r Resources) {
	if p.Routed() && t.Tokens == 1 {
		r.Schedule = PerSlot
	} else if p.Routed() {
		r.Schedule = Sorted
	}
	r.WeightStageBytes = quant.RoundUp(t.Rows()*t.KWarps*Span/2+scaleBytes(t, p), 128)
	r.KInOrder = t.InOrder || p.GroupBlocks == 4
	r.LateScales = t.Tokens == 1 && card.Hopper && p.Format.Traits().FP4 && p.Invariant == Partition{}
	r.Widths = 1
	if r.Schedule == Sorted && t.WGMMA && t.Persistent() && t.Tokens >= 96 && t.Tokens%32 == 0 {
		r.Widths = 4
	}
	r.PromotedInRegisters = t.promotedInRegisters()
	turns := t.RowWarps * min(t.Tokens, t.sums()/4) // see split_k.cuh
	r.SplitKBytes = (turns*(t.KWarps-1) + quant.CeilDiv(turns, t.Split)*(t.Split-1)) * 32 * 16
	r.OwnSplitKSpace = r.SplitKBytes <= ownSplitKBytes/t.CTAsInSM
	r.ProducerRegisters, r.ConsumerRegisters = t.registers()
	r.SerialParts = max(p.Invariant.Split/t.Split, 1)
	r.OrderedSplitK = p.Invariant != Partition{} && max(t.KWarps, t.Split) > 2 // two parts commute
	return r
}

// fitMemory gives the ring as many buffers as fit beside the rest of gemm.cu's shared memory.
func (p *Plan) fitMemory(problem *Problem, card *Card) bool {
	p.XStageBytes = p.KWarps * p.Tokens * Span * 2
	fixedBytes, bufferBytes := 0, p.WeightStageBytes
	if p.FP8 {
		p.XStageBytes /= 2
		fixedBytes = p.consumers() * (p.sums()*2 - 16*p.PromotedInRegisters) // see promotion.cuh
	}
	if p.Resident {
		fixedBytes += p.ownStages() * p.XStageBytes
	} else {
		bufferBytes += p.XStageBytes
		p.PreparedBytes = p.AllTokenTiles() * p.Stages * p.XStageBytes
	}
	if p.OwnSplitKSpace {
		fixedBytes += p.SplitKBytes
	}

	usefulBuffers, leastBuffers := min(p.ownStages(), MaxBuffers), 2
	if p.Persistent() {
		usefulBuffers = MaxBuffers
	}
	if card.Hopper {
		leastBuffers = 3
	}
	budget := min(card.SharedBytesPerBlock, card.SharedBytesPerSM/p.CTAsInSM-reservedSharedBytes) - barrierBytes
	p.Buffers = min((budget-fixedBytes)/bufferBytes, usefulBuffers)
	// A CTA asks for enough to keep more than CTAsInSM out of an SM. After a dependent launch they would crowd into
	// the SMs that come free first.
	crowdingBytes := card.SharedBytesPerSM / (p.CTAsInSM + 1)
	p.SharedBytes = max(fixedBytes+p.Buffers*bufferBytes, p.SplitKBytes, crowdingBytes) + barrierBytes
	return p.Buffers >= min(usefulBuffers, leastBuffers) && p.SplitKBytes <= budget
}
