package main

import (
	"math"
	"reflect"
	"slices"

	"aiter_go/kernels/cuda/plan"
)

// regret is how much slower than the fastest plan that was timed the model's choice among them is, on average.
func regret(model *plan.Model, problems []timedProblem) (mean float64) {
	for _, p := range problems {
		cheapest, chosen := math.Inf(1), 0.0
		for _, t := range p.timings {
			if cost := model.Total(t.plans, p.products, p.card); cost < cheapest {
				cheapest, chosen = cost, t.microseconds
			}
		}
		mean += (chosen/p.least - 1) / float64(len(problems))
	}
	return mean
}

// misfit is the mean square error of the differences between a problem's plans, as a share of its best time. Only
// differences count, as the model leaves out what all plans share, and fast plans count most.
func misfit(model *plan.Model, problems []timedProblem) (mean float64) {
	for _, p := range problems {
		var weights, sum, squares float64
		for _, t := range p.timings {
			weight := math.Pow(p.least/t.microseconds, 4)
			miss := (model.Total(t.plans, p.products, p.card) - t.microseconds) / p.least
			weights, sum, squares = weights+weight, sum+weight*miss, squares+weight*miss*miss
		}
		mean += (squares/weights - sum*sum/weights/weights) / float64(len(problems))
	}
	return mean
}

// softRegret is regret for a planner that takes each plan by chance, half as often for each 1% that it costs more.
// Unlike regret it changes smoothly with the model.
func softRegret(model *plan.Model, problems []timedProblem) (mean float64) {
	var costs []float64
	for _, p := range problems {
		costs = costs[:0]
		for _, t := range p.timings {
			costs = append(costs, model.Total(t.plans, p.products, p.card))
		}
		var chances, sum float64
		for i, t := range p.timings {
			chance := math.Exp2(100 * (slices.Min(costs) - costs[i]) / p.least)
			chances, sum = chances+chance, sum+chance*(t.microseconds/p.least-1)
		}
		mean += sum / chances / float64(len(problems))
	}
	return mean
}

// anchoring is the misfit that changing a constant by a factor of e must save. It holds in place those that the
// timings say little about.
const anchoring = 5e-3

// regretWeight makes the two parts of the loss about as large as each other.
const regretWeight = 0.1

// fit scales one constant at a time, in ever smaller steps, for as long as that helps.
func fit(start plan.Model, problems []timedProblem) plan.Model {
	model := start
	constants, anchors := reflect.ValueOf(&model).Elem(), reflect.ValueOf(start)
	loss := func() float64 {
		total := misfit(&model, problems) + regretWeight*softRegret(&model, problems)
		for i := range constants.NumField() {
			total += anchoring * math.Pow(math.Log(constants.Field(i).Float()/anchors.Field(i).Float()), 2)
		}
		return total
	}
	least := loss()
	for step := 1.3; step > 1.01; {
		before := least
		for i := range 2 * constants.NumField() {
			constant, factor := constants.Field(i/2), math.Pow(step, float64(1-i%2*2))
			constant.SetFloat(constant.Float() * factor)
			if tried := loss(); tried < least {
				least = tried
			} else {
				constant.SetFloat(constant.Float() / factor)
			}
		}
		if least > 0.995*before {
			step = math.Sqrt(step)
		}
	}
	return model
}
