package cuda

import (
	"math/rand/v2"
	"testing"
)

func TestAPartOfACardIsPlannedForItsSMsAndKeepsTheOrderOfSums(t *testing.T) {
	for _, clusters := range [][maxSplit + 1]int{{1: 2}, {1: 8, 4, 2, 2}, {1: 16, 8, 5, 4, 3, 2, 2, 2}, {1: 120, 60}} {
		part := describedCard(9, 0, clusters[1], 228, 3.35e12)
		part.clusters, part.whole = clusters, h100
		r := rand.New(rand.NewPCG(3, 4))
		for range 200 {
			problem := randomProblem(r)
			p, whole := planOn(part, problem), planOn(h100, problem)
			if clusters[p.split] == 0 || p.persistent() && p.ctas > part.SMs*p.ctasInSM {
				t.Fatalf("%d SMs: %+v got %v", part.SMs, problem, &p)
			}
			p.ctasInSM = whole.ctasInSM
			if !whole.relay && clusters[whole.split] > 0 && p.tiling != whole.tiling {
				t.Fatalf("%d SMs: %+v got %v, and on the whole card %v", part.SMs, problem, &p, &whole)
			}
		}
	}
}
