package main

import (
	"testing"

	"aiter_go/kernels/cuda/plan"
)

func TestThePlannerChoosesWellAmongTimingsThatItWasNotFittedTo(t *testing.T) {
	_, heldOut, err := readTimings()
	if err != nil || len(heldOut) < 30 {
		t.Fatalf("%d problems are held out: %v", len(heldOut), err)
	}
	if mean := regret(&plan.Fitted, heldOut); mean > 0.035 {
		t.Errorf("its choices are %.1f%% slower than the best on average", 100*mean)
	}
	for i, p := range heldOut {
		if worst := regret(&plan.Fitted, heldOut[i:i+1]); worst > 0.3 {
			t.Errorf("%v: its choice is %.0f%% slower than the best", p.job, 100*worst)
		}
	}
}

func TestFittingMendsAWrongConstant(t *testing.T) {
	fitting, _, _ := readTimings()
	fitting = fitting[:20]
	wrong := plan.Fitted
	wrong.PrepareLaunch *= 4
	if mended := fit(wrong, fitting); mended.PrepareLaunch > 0.7*wrong.PrepareLaunch {
		t.Errorf("PrepareLaunch went from %g to %g", wrong.PrepareLaunch, mended.PrepareLaunch)
	}
}
