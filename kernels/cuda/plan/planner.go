package plan

import (
	"math"
	"math/bits"
	"slices"

	"aiter_go/kernels/cuda/memo"
	"aiter_go/quant"
)

// PlannedM is the M that a tiling is chosen for. Nearby M share it, which keeps the variants of a layer few.
func (p *Problem) PlannedM() int {
	switch m := p.M; {
	case m == 1, p.Routed() && m <= 4:
		return m
	case m <= 8:
		return 8
	case p.Routed(): // the tiles only change with the tokens of each expert
		return quant.RoundUp(m, max(8, 1<<bits.Len(uint(m-1))/8))
	case m <= 192:
		return quant.RoundUp(m, 16)
	default:
		return quant.RoundUp(m, max(32, 1<<bits.Len(uint(m-1))/64))
	}
}

// Ranked is a plan and its cost.
type Ranked struct {
	Plan
	Cost float64
}

// Rank yields each of the tilings that suits a problem.
func Rank(tilings []Tiling, p *Problem, card *Card) func(yield func(*Ranked) bool) {
	return func(yield func(*Ranked) bool) {
		var r Ranked
		for _, t := range tilings {
			var fits bool
			if r.Plan, fits = LayOut(t, p, card); fits && worthRanking(&r.Plan, p, card) {
				if r.Cost = Fitted.Cost(&r.Plan, p, card); !yield(&r) {
					return
				}
			}
		}
	}
}

func worthRanking(p *Plan, problem *Problem, card *Card) bool {
	room := card.Clusters[p.Split] * p.Split
	switch {
	case room == 0,
		p.CTAsInSM > 1 && p.CTAs <= room,        // it would leave half of each SM unused
		(p.StreamK || p.FP8) && problem.M <= 64, // a large scratch beside the weights; no gain
		p.Tokens == 1 && problem.M > 1 && !problem.Routed():
		return false
	}
	return true
}

// products are one, or the two of a layer of experts, which must have the same tiles of tokens.
type products[T any] struct {
	each  [2]T
	count int
}

// choose returns the cheapest tilings, or none.
func choose(problems products[Problem], card *Card) (best products[Tiling]) {
	type choice struct {
		tilings [2]Tiling
		costs   [2]float64
	}
	var byTokens [257]*choice
	for i, p := range problems.each[:problems.count] {
		for r := range Rank(candidates(problems, i, card), &p, card) {
			if byTokens[r.Tokens] == nil {
				byTokens[r.Tokens] = &choice{costs: [2]float64{math.Inf(1), math.Inf(1)}}
			}
			if r.Schedule == Sorted && i == 0 {
				r.Cost += Fitted.Sort
			}
			if c := byTokens[r.Tokens]; r.Cost < c.costs[i] {
				c.tilings[i], c.costs[i] = r.Tiling, r.Cost
			}
		}
	}
	least := math.Inf(1)
	for _, c := range byTokens {
		if c == nil {
			continue
		}
		total := 0.0
		for _, cost := range c.costs[:problems.count] {
			total += cost
		}
		if total < least {
			best, least = products[Tiling]{c.tilings, problems.count}, total
		}
	}
	return best
}

// candidates are the tilings to rank. A part of a card adds in the whole card's order, so that a result does not depend
// on the stream that made it. It cannot if its SMs hold no such cluster, or if their number sets the order.
func candidates(problems products[Problem], index int, card *Card) []Tiling {
	if card.Whole == nil {
		return Tilings()
	}
	whole := choose(problems, card.Whole)
	if slices.ContainsFunc(whole.each[:whole.count], func(t Tiling) bool { return t.StreamK || card.Clusters[t.Split] == 0 }) {
		return Tilings()
	}
	return slices.DeleteFunc(slices.Clone(Tilings()), func(t Tiling) bool {
		t.CTAsInSM = whole.each[index].CTAsInSM
		return t != whole.each[index]
	})
}

type question struct {
	products[Problem]
	card *Card
}

var chosen = memo.Map[question, products[Tiling]]{Limit: 1 << 14}

// Choose fills in a plan for a product, or for each of the two of a layer of experts. A dense product always has one,
// which loops over tiles of mma. For more experts than can be sorted, with many tokens, it reports false.
func Choose(plans []Plan, problems []Problem, card *Card) bool {
	q := question{card: card}
	q.count = copy(q.each[:], problems)
	for i := range problems {
		q.each[i].M = problems[i].PlannedM()
	}
	tilings, _ := chosen.Get(q, func() (products[Tiling], error) { return choose(q.products, card), nil })
	for i, t := range tilings.each[:tilings.count] {
		plans[i], _ = LayOut(t, &problems[i], card)
	}
	return tilings.count > 0
}
