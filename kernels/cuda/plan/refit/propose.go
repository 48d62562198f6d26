package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"aiter_go/kernels/cuda/plan"
)

var (
	denseOps    = []string{"mxfp4", "fused", "nvfp4", "awq", "fused-fp8"}
	denseLayers = [][2]int{{4096, 4096}, {14336, 4096}, {4096, 14336}, {1024, 4096}, {2048, 3072}, {2880, 512}, {7168, 2048}, {2112, 7168}, {10240, 8192}, {28672, 4096}}
	denseM      = []int{1, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 4096}

	expertOps = []string{"mxfp4", "nvfp4", "awq"}
	// As n, k, experts for each token, and experts.
	expertLayers = [][4]int{{5760, 2880, 4, 32}, {1536, 2048, 8, 128}, {512, 7168, 8, 256}, {28672, 4096, 2, 8}, {2816, 2048, 6, 64}}
	expertM      = []int{1, 4, 16, 128, 512, 1024, 4096}
)

// proposedJobs give each layer and M one op, by turns.
func proposedJobs(experts bool, turn int) (jobs []job) {
	if experts {
		for i, l := range expertLayers {
			for j, m := range expertM {
				jobs = append(jobs, job{expertOps[(i+j+turn)%len(expertOps)], m, l[0], l[1], l[2], l[3]})
			}
		}
	} else {
		for i, l := range denseLayers {
			for j, m := range denseM {
				jobs = append(jobs, job{op: denseOps[(i+j+turn)%len(denseOps)], m: m, n: l[0], k: l[1]})
			}
		}
	}
	// The weights are made once for each op and layer.
	slices.SortStableFunc(jobs, func(a, b job) int { return cmp.Or(a.n-b.n, a.k-b.k, strings.Compare(a.op, b.op)) })
	return jobs
}

type candidate struct {
	tilings []plan.Tiling
	cost    float64
}

// candidates vary one product's tiling at a time, and give the other the best with as many tokens. They are in order.
func candidates(products []plan.Problem, card *plan.Card) (all []candidate) {
	var ranked [2][]plan.Ranked
	for i := range products {
		for r := range plan.Rank(plan.Tilings(), &products[i], card) {
			ranked[i] = append(ranked[i], *r)
		}
		slices.SortStableFunc(ranked[i], func(a, b plan.Ranked) int { return cmp.Compare(a.Cost, b.Cost) })
	}
	for i := range products {
		for _, r := range ranked[i] {
			plans := []plan.Plan{r.Plan}
			if len(products) > 1 {
				other := slices.IndexFunc(ranked[1-i], func(o plan.Ranked) bool { return o.Tokens == r.Tokens })
				if other < 0 {
					continue
				}
				plans = slices.Insert(plans, 1-i, ranked[1-i][other].Plan)
			}
			c := candidate{cost: plan.Fitted.Total(plans, products, card)}
			for _, p := range plans {
				c.tilings = append(c.tilings, p.Tiling)
			}
			all = append(all, c)
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int { return cmp.Compare(a.cost, b.cost) })
	return slices.CompactFunc(all, func(a, b candidate) bool { return slices.Equal(a.tilings, b.tilings) })
}

// propose takes the cheapest plans, but lets each that it has taken make those of its kind dearer, so that a wrong
// belief about a whole kind shows.
func propose(out io.Writer, experts bool, count, turn int) {
	const dearer = 1.06
	for _, j := range proposedJobs(experts, turn) {
		all := candidates(j.problems(), plan.Cards["H100"])
		for range min(count, len(all)) {
			slices.SortStableFunc(all, func(a, b candidate) int { return cmp.Compare(a.cost, b.cost) })
			taken := all[0]
			var names []string
			for _, t := range taken.tilings {
				names = append(names, t.String())
			}
			fmt.Fprintf(out, "%v,%s\n", j, strings.Join(names, " | "))
			all = all[1:]
			for i := range all {
				if slices.EqualFunc(all[i].tilings, taken.tilings, sameKind) {
					all[i].cost *= dearer
				}
			}
		}
	}
}

func sameKind(a, b plan.Tiling) bool {
	return a.WGMMA == b.WGMMA && a.Resident == b.Resident && a.InOrder == b.InOrder &&
		a.Tokens == b.Tokens && a.Persistent() == b.Persistent()
}
