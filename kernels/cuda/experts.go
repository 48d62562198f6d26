package cuda

import (
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// Experts implements backend.Backend.
func (Backend) Experts(host backend.Host, job *quant.Experts) error {
	first, second := job.Products(placeholder, placeholder)
	return multiplyRouted(host, []quant.GroupedGemm{first, second}, &job.Out, !job.WeighFirst)
}

// GroupedGemm implements backend.Backend.
func (Backend) GroupedGemm(host backend.Host, job *quant.GroupedGemm) error {
	return multiplyRouted(host, []quant.GroupedGemm{*job}, &job.Out, false)
}

// routedTask has a placeholder for its results.
func routedTask(job *quant.GroupedGemm) task {
	stack, r := &job.W, &job.Routing
	gemm := stack.Epilogue(0, job.Gate)
	gemm.X, gemm.QuantizeX = quant.Operand{Rows: job.X.Rows, K: job.X.Cols, Data: job.X}, job.QuantizeX
	gemm.W, gemm.Out = stack.All, placeholderMatrix(job.Out.DType, job.Out.Rows, job.Out.Cols)
	gemm.W.Rows, gemm.W.K, gemm.Precision = stack.N, stack.K, job.Precision
	t := task{Gemm: &gemm, rounding: quant.RCeil, stack: stack, tokens: r.IDs.Rows, weighted: job.Weighted}
	t.routing = plan.Routing{PerToken: r.IDs.Cols, Experts: stack.Count, AllExperts: max(stack.Count, r.Map.Cols, r.Mask.Cols)}
	t.strides.w, t.strides.wScales, t.strides.wZeros = formats[stack.All.Format].expertStrides(stack)
	t.strides.bias, t.strides.global = rowStrideBytes(&stack.Bias), rowStrideBytes(&stack.Globals)
	return t
}

// mostAssignedExperts is what an Assignment of routing.cuh can name.
const mostAssignedExperts = 1 << 23

// multiplyRouted runs one or two products, the second on the results of the first, and sums the last one's into out.
// They all run on tensor cores, or none does, since they share the order of their rows.
func multiplyRouted(host backend.Host, jobs []quant.GroupedGemm, out *quant.Matrix, weighSum bool) (err error) {
	var tasks [2]task
	var described [2]operands
	var problems [2]plan.Problem
	var plans [2]plan.Plan
	last, fast := len(jobs)-1, jobs[0].W.Count <= mostAssignedExperts
	for i := range jobs {
		var suits bool
		tasks[i] = routedTask(&jobs[i])
		tasks[i].isSecond = i > 0
		described[i], suits = tasks[i].operands()
		problems[i], fast = tasks[i].problem(&described[i]), fast && suits
	}
	if fast {
		if fast, err = choosePlans(host, plans[:last+1], problems[:last+1]); err != nil {
			return err
		}
	}
	if fast {
		dropNeedlessPrePass(&plans[last], &problems[last], &tasks[last], &described[last])
	}

	var params productWithMaps
	if params.routing, err = routingOf(host, &jobs[0].Routing, jobs[0].W.Count); err != nil {
		return err
	}
	rows := jobs[0].Routing.Slots()
	if plans[0].Schedule == plan.Sorted {
		rows = plans[0].TokenTiles * plans[0].Tokens
		if params.sorted, err = sortSlots(host, &params.routing, &plans[0], jobs[0].Weighted); err != nil {
			return err
		}
	}
	prepared, err := placeResults(host, tasks[:last+1], &plans, rows)
	if err != nil {
		return err
	}
	for i := range jobs {
		switch {
		case i > 0 && plans[i].Schedule == plan.Sorted:
			params.slotsInXRow = 0
		case jobs[i].XPerSlot:
			params.slotsInXRow = 1
		default:
			params.slotsInXRow = uint32(jobs[i].Routing.IDs.Cols)
		}
		if fast {
			err = multiply(host, &tasks[i], &described[i], &plans[i], prepared[i], &params)
		} else {
			err = multiplyPlainly(host, tasks[i], &params.product)
		}
		if err != nil {
			return err
		}
	}
	if !weighSum {
		params.routing.weights = matrix{}
	}
	return combine(host, &params.routing, &params.sorted, &tasks[last].Out, out)
}

// placeResults gives each task scratch for its results, and returns that for its prepared activations. The second
// product's results take the place of the first one's activations, which are as large and have been used by then.
func placeResults(host backend.Host, tasks []task, plans *[2]plan.Plan, rows int) (prepared [2][]byte, err error) {
	for i := range tasks {
		out, bytes := &tasks[i].Out, plans[i].Scratch().Bytes
		out.Rows = rows
		if next := i + 1; next < len(tasks) {
			bytes = max(bytes, rows*rowStrideBytes(&tasks[next].Out))
		}
		if bytes > 0 {
			if prepared[i], err = host.Scratch(bytes); err != nil {
				return prepared, err
			}
		}
		if i > 0 {
			out.Data, tasks[i].X.Data, tasks[i].X.Rows = prepared[0], tasks[0].Out, rows
		} else if *out, err = scratchMatrix(host, out.DType, rows, out.Cols); err != nil {
			return prepared, err
		}
	}
	return prepared, nil
}
