package plan

import (
	"math/rand/v2"
	"testing"
)

func TestAPartOfACardIsPlannedForItsSMsAndKeepsTheOrderOfSums(t *testing.T) {
	for _, clusters := range [][MaxSplit + 1]int{{1: 2}, {1: 8, 4, 2, 2}, {1: 16, 8, 5, 4, 3, 2, 2, 2}, {1: 120, 60}} {
		part := hopper(3.35e12)
		part.SMs, part.Clusters, part.Whole = clusters[1], clusters, h100
		r := rand.New(rand.NewPCG(3, 4))
		for range 200 {
			problem := randomProblem(r)
			p, whole := planOn(part, problem), planOn(h100, problem)
			if clusters[p.Split] == 0 || p.Persistent() && p.CTAs > part.SMs*p.CTAsInSM {
				t.Fatalf("%d SMs: %+v got %v", part.SMs, problem, &p)
			}
			p.CTAsInSM = whole.CTAsInSM
			if !whole.StreamK && clusters[whole.Split] > 0 && p.Tiling != whole.Tiling {
				t.Fatalf("%d SMs: %+v got %v, and on the whole card %v", part.SMs, problem, &p, &whole)
			}
		}
	}
}
