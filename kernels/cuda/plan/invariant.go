package plan

import (
	"math"
	"slices"

	"aiter_go/kernels/cuda/memo"
)

// admits reports whether a tiling can add in this partition's order. A persistent CTA can take the parts of a cluster
// one after another: see mainloop.cuh. The zero Partition admits all.
func (p Partition) admits(t *Tiling) bool {
	return p == Partition{} || !t.FP8 && !t.InOrder && (t.Partition == p || p.KWarps == 1 && t.Persistent() && !t.StreamK)
}

// weighedM are the sizes of batch that an invariant partition is to suit, all alike.
var weighedM = [...]int{1, 16, 64, 256, 1024, 4096}

var invariantPartitions = memo.Map[question, Partition]{Limit: 1 << 12}

// MakeInvariant gives the problem the partition that its weights have for every M and every number of batches. Then a
// row's bits depend on no other row: mma and wgmma add alike, and so do all sizes of tile.
func (p *Problem) MakeInvariant(card *Card) {
	if card.Whole != nil {
		card = card.Whole
	}
	p.MayUseFP8 = false
	q := question{card: card}
	q.each[0] = *p
	q.each[0].M, q.each[0].Batches = 0, 1
	p.Invariant, _ = invariantPartitions.Get(q, func() (Partition, error) { return bestPartition(q.each[0], card), nil })
}

// bestPartition has the least product of its costs at weighedM.
func bestPartition(p Problem, card *Card) Partition {
	best, least, tried := Partition{KWarps: 1, Split: 1}, math.Inf(1), []Partition{}
	for _, t := range Tilings() {
		if p.Invariant = t.Partition; t.StreamK || slices.Contains(tried, p.Invariant) {
			continue
		}
		tried = append(tried, p.Invariant)
		product := 1.0
		for _, p.M = range weighedM {
			cheapest := math.Inf(1)
			for r := range Rank(Tilings(), &p, card) {
				cheapest = min(cheapest, r.Cost)
			}
			product *= cheapest
		}
		if product < least {
			best, least = p.Invariant, product
		}
	}
	return best
}
