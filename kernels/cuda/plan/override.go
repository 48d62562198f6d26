package plan

import (
	"errors"
	"fmt"
	"strings"
)

// Override overrules the planner, for tests and tuning. The zero Override leaves it alone.
type Override struct {
	card    *Card
	tilings []Tiling
}

// ParseOverride takes the name of one of Cards, to plan for that; a tiling, for every product; or two tilings with
// " | " between them, for the two products of experts.
func ParseOverride(text string) (o Override, err error) {
	if o.card = Cards[text]; o.card != nil || text == "" {
		return o, nil
	}
	for name := range strings.SplitSeq(text, " | ") {
		t, err := Named(name)
		if err != nil {
			return o, fmt.Errorf("%w, nor a card", err)
		}
		o.tilings = append(o.tilings, t)
	}
	if last := len(o.tilings) - 1; last > 1 || o.tilings[last].Tokens != o.tilings[0].Tokens {
		return o, fmt.Errorf("%q is not two tilings with the same number of tokens", text)
	}
	return o, nil
}

// Choose is the function Choose, but for what is overruled. It may first make the problems invariant.
func (o *Override) Choose(plans []Plan, problems []Problem, card *Card, invariant bool) (fits bool, err error) {
	if o.card != nil {
		card = o.card
	}
	if invariant {
		for i := range problems {
			problems[i].MakeInvariant(card)
		}
	}
	if o.tilings == nil {
		if fits = Choose(plans, problems, card); !fits && invariant {
			err = errors.New("no batch-invariant plan fits so large a call, or so few SMs: divide the call")
		}
		return fits, err
	}
	for i := range problems {
		t := o.tilings[min(i, len(o.tilings)-1)]
		if plans[i], fits = LayOut(t, &problems[i], card); !fits {
			return false, fmt.Errorf("the forced tiling %q does not fit %+v", t, problems[i])
		}
	}
	return true, nil
}
