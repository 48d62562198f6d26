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
	case m <= 64:
		return quant.RoundUp(m, 16)
	default:
		return quant.RoundUp(m, max(32, 1<<bits.Len(uint(m-1))/64))
	}
}

// choose returns the cheapest tiling. One that loops over tiles of mma always fits.
func choose(p problem, card *card) (best tiling) {
	least := math.Inf(1)
	for _, t := range tilings() {
		candidate, fits := layOut(t, &p, card.Limits)
		// Only a second CTA of the same launch has a use for the other half of an SM. At M up to 64, relayed sums
		// would be a large scratch beside the weights, and FP8 gains nothing.
		if !fits || card.clusters[t.split] == 0 ||
			t.ctasInSM > 1 && candidate.ctas <= card.clusters[t.split]*t.split ||
			(t.relay || t.fp8) && p.m <= 64 ||
			t.tokens == 1 && p.m > 1 {
			continue
		}
		if c := cost(&candidate, &p, card); c < least {
			best, least = t, c
		}
	}
	return best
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
