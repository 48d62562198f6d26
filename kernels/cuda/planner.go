package cuda

import (
	"fmt"
	"math"
	"math/bits"
	"sync/atomic"

	"aiter_go/gpu"
	"aiter_go/quant"
)

// plannedM is the M that a tiling is chosen for. Nearby M share it, which keeps the variants of a layer few.
func plannedM(m int) int {
	switch {
	case m == 1:
		return 1
	case m <= 8:
		return 8
	case m <= 96:
		return quant.RoundUp(m, 16)
	default:
		return quant.RoundUp(m, max(32, 1<<bits.Len(uint(m-1))/64))
	}
}

// choose returns the cheapest tiling. One that loops over tiles of mma always fits.
func choose(p problem, card *card) (best tiling) {
	least := math.Inf(1)
	for _, t := range card.candidates(p) {
		candidate, fits := layOut(t, &p, card.Limits)
		if !fits || !worthRanking(&candidate, &p, card) {
			continue
		}
		if c := cost(&candidate, &p, card); c < least {
			best, least = t, c
		}
	}
	return best
}

func worthRanking(p *plan, problem *problem, card *card) bool {
	room := card.clusters[p.split] * p.split
	switch {
	case room == 0,
		p.ctasInSM > 1 && p.ctas <= room,      // it would leave half of each SM unused
		(p.relay || p.fp8) && problem.m <= 64, // a large scratch beside the weights; no gain
		p.tokens == 1 && problem.m > 1:
		return false
	}
	return true
}

type question struct {
	problem
	card *card
}

var chosen = memo[question, tiling]{limit: 1 << 14}

func planOn(card *card, p problem) plan {
	q := question{p, card}
	q.m = plannedM(p.m)
	t, _ := chosen.get(q, func() (tiling, error) { return choose(q.problem, card), nil })
	out, _ := layOut(t, &p, card.Limits)
	return out
}

// override is a tiling or a card to plan for.
type override struct {
	tiling tiling
	card   *card
}

var forced atomic.Pointer[override]

// Tilings names all that Force takes, besides cards.
func Tilings() (names []string) {
	for _, t := range tilings() {
		names = append(names, t.String())
	}
	return names
}

// Force makes every GEMM on tensor cores in this process use one tiling, or the plans of another card such as
// "sm_86". The empty name lets the planner choose again.
func Force(name string) error {
	if name == "" {
		forced.Store(nil)
		return nil
	}
	if card, known := otherCards[name]; known {
		forced.Store(&override{card: card})
		return nil
	}
	for _, t := range tilings() {
		if t.String() == name {
			forced.Store(&override{tiling: t})
			return nil
		}
	}
	return fmt.Errorf("%q is neither a tiling nor a card", name)
}

func planFor(device *gpu.Device, p problem) (plan, error) {
	o := forced.Load()
	if o == nil {
		card, err := cardOf(device)
		if err != nil {
			return plan{}, err
		}
		return planOn(card, p), nil
	}
	if o.card != nil {
		return planOn(o.card, p), nil
	}
	out, fits := layOut(o.tiling, &p, device.Limits)
	if !fits {
		return out, fmt.Errorf("the forced tiling %q does not fit %+v", o.tiling, p)
	}
	return out, nil
}
