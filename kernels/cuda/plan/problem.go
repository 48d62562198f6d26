// Package plan chooses how the CUDA GEMM runs a product: it lists the tilings, lays each out for a problem and a card,
// and ranks them by a cost model. It is pure Go, and needs no GPU.
package plan

import (
	"math"

	"aiter_go/quant"
)

// Problem is all that the choice of a plan depends on. Layouts and the source of the activations are left out, so
// that they cannot change the order of a sum.
type Problem struct {
	M, N, K, Batches int
	Format           quant.Format
	// GroupBlocks is how many consecutive blocks of 32 k are sure to share their scale, 1 or 4.
	GroupBlocks int
	MayUseFP8   bool
	// DirectX says that a tile of X needs no pre-pass: the decoder can take k in order, X has the type of the
	// tensor cores, and no rows are gathered.
	DirectX bool
	// Halves says that a tile's rows come from two runs, of gate rows and of up rows.
	Halves bool
	Routing
	// Invariant, unless it is zero, is the partition whose order the sums must have: see MakeInvariant.
	Invariant Partition
}

// Routing is zero for a dense product. Otherwise each of the M tokens goes to PerToken of AllExperts, of which Experts
// are held here.
type Routing struct{ PerToken, Experts, AllExperts int }

// Routed reports whether the product is one of experts.
func (r *Routing) Routed() bool { return r.Experts > 0 }

// Slots is the number of rows that the product has at most.
func (p *Problem) Slots() int { return p.M * p.PerToken }

// mostTiles is the number of tiles of tokens that the worst routing needs.
func (p *Problem) mostTiles(tokens int) int {
	first := min(p.Slots(), p.Experts)
	return first + (p.Slots()-first)/tokens
}

// routerSpread is the standard deviation of the experts' shares of the tokens, over their mean. Trained routers are
// uneven, and a tile size that only suits an even one would often need a second tile for a few tokens.
const routerSpread = 0.25

func (p *Problem) expectedSlots() float64 {
	return float64(p.Slots()) * min(float64(p.Experts)/float64(p.AllExperts), 1)
}

// expectedExperts is how many get a token.
func (p *Problem) expectedExperts() float64 {
	return float64(p.Experts) * (1 - math.Pow(max(1-float64(p.PerToken)/float64(p.AllExperts), 0), float64(p.M)))
}

// expectedTiles of tokens, if each expert's number of them is normally distributed.
func (p *Problem) expectedTiles(tokens int) float64 {
	experts := float64(p.Experts)
	mean := p.expectedSlots() / experts
	if tokens == 1 {
		return p.expectedSlots()
	} else if mean > 8*float64(tokens) {
		return p.expectedSlots()/float64(tokens) + experts/2
	}
	tiles, deviation := p.expectedExperts(), math.Sqrt(mean+routerSpread*routerSpread*mean*mean)
	for full := tokens; full < min(p.M, 24*tokens); full += tokens {
		tiles += experts * math.Erfc((float64(full)+0.5-mean)/deviation/math.Sqrt2) / 2
	}
	return tiles
}

// ScalesInSpan is the number of scales that a row of FP4 weights has in a span.
func ScalesInSpan(format quant.Format) int { return Span / format.Traits().Block }

// HasScaleWindows reports whether a buffer has room for rows of FP4 scales that begin in the middle of a word.
func (p *Problem) HasScaleWindows() bool {
	traits := p.Format.Traits()
	return traits.FP4 && quant.CeilDiv(p.K, traits.Block)%4 != 0
}
