package main

import (
	_ "embed"
	"encoding/csv"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"

	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// timingsCSV has the columns op, m, n, k, per_token, experts, plan, card and microseconds. For experts, a row is a
// whole layer, whose first product has the weights [n, k].
//
//go:embed timings.csv
var timingsCSV string

// job is what a row times, but for its plan. The ops are the benchmark's.
type job struct {
	op                         string
	m, n, k, perToken, experts int
}

func (j job) String() string {
	return fmt.Sprintf("%s,%d,%d,%d,%d,%d", j.op, j.m, j.n, j.k, j.perToken, j.experts)
}

func (j job) problems() []plan.Problem {
	p := plan.Problem{
		M: j.m, N: j.n, K: j.k, Batches: 1, GroupBlocks: 1, Format: quant.MXFP4, MayUseFP8: j.op == "fused-fp8",
		Routing: plan.Routing{PerToken: j.perToken, Experts: j.experts, AllExperts: j.experts},
	}
	for format := quant.MXFP4; format.Known(); format++ {
		if format.String() == j.op {
			p.Format = format
		}
	}
	p.DirectX = !p.Routed() && p.Format.String() == j.op && (p.Format != quant.NVFP4 || p.K%256 == 0)
	products := []plan.Problem{p}
	if p.Routed() {
		products = append(products, p)
		products[0].Halves, products[1].N, products[1].K = true, j.k, j.n/2
	}
	for i := range products {
		if p.Format.Traits().Block == 0 && products[i].K%plan.Span == 0 {
			products[i].GroupBlocks, products[i].DirectX = 4, i == len(products)-1
		}
	}
	return products
}

type timing struct {
	plans        []plan.Plan
	microseconds float64
}

type timedProblem struct {
	job
	products []plan.Problem
	card     *plan.Card
	timings  []timing
	least    float64
}

// readTimings holds one problem in four out of the fit. It leaves out tilings that the planner no longer has.
func readTimings() (fitting, heldOut []timedProblem, err error) {
	rows, err := csv.NewReader(strings.NewReader(timingsCSV)).ReadAll()
	if err != nil {
		return nil, nil, err
	}
	var all []timedProblem
	for _, row := range rows[1:] {
		j, card := job{op: row[0]}, plan.Cards[row[7]]
		if _, err := fmt.Sscan(strings.Join(row[1:6], " "), &j.m, &j.n, &j.k, &j.perToken, &j.experts); err != nil || card == nil {
			return nil, nil, fmt.Errorf("%q has a bad size or an unknown card", row)
		}
		if len(all) == 0 || all[len(all)-1].job != j || all[len(all)-1].card != card {
			all = append(all, timedProblem{job: j, products: j.problems(), card: card})
		}
		if err := all[len(all)-1].add(row[6], row[8]); err != nil {
			return nil, nil, err
		}
	}
	for _, p := range all {
		if len(p.timings) < 2 {
			continue
		} else if crc32.ChecksumIEEE([]byte(p.job.String()))%4 == 0 {
			heldOut = append(heldOut, p)
		} else {
			fitting = append(fitting, p)
		}
	}
	return fitting, heldOut, nil
}

func (p *timedProblem) add(tilings, microseconds string) (err error) {
	t := timing{plans: make([]plan.Plan, len(p.products))}
	if t.microseconds, err = strconv.ParseFloat(microseconds, 64); err != nil {
		return err
	}
	if override, unknown := plan.ParseOverride(tilings); unknown == nil {
		if fits, _ := override.Choose(t.plans, p.products, p.card, false); fits {
			p.timings = append(p.timings, t)
			if p.least == 0 || t.microseconds < p.least {
				p.least = t.microseconds
			}
		}
	}
	return nil
}
