package cuda

import (
	"testing"

	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

func stackTwice(job *quant.Gemm) {
	size := func(m *quant.Matrix) int { return m.Rows * m.RowStride }
	s := &job.BatchStrides
	job.Batches, s.X, s.W, s.WScales, s.Out = 2, size(&job.X.Data), size(&job.W.Data), size(&job.W.Scales), size(&job.Out)
}

func TestDeliveryFollowsTheLayouts(t *testing.T) {
	wide, _ := plan.Named("wgmma prepared tile=256x128 warps=8x1 split=1 persm=1")
	shuffled, nvfp4 := fused(4096, 4096), Layer{N: 4096, K: 4096, Format: quant.NVFP4, DType: quant.BF16}
	awq := Layer{N: 4096, K: 4096, Format: quant.AWQ, Group: 128, DType: quant.F16}
	all, threadsStore := delivery{true, true, false, 256}, delivery{true, true, false, 0}
	for name, c := range map[string]struct {
		layer  Layer
		change func(job *quant.Gemm)
		want   delivery
	}{
		"shuffled":          {shuffled, func(*quant.Gemm) {}, all},
		"plain":             {nvfp4, func(*quant.Gemm) {}, all},
		"AWQ":               {awq, func(*quant.Gemm) {}, delivery{true, false, true, 256}},
		"AWQ, misaligned x": {awq, func(job *quant.Gemm) { job.X.Data.RowStride++ }, delivery{true, false, false, 256}},
		"wider out":         {shuffled, func(job *quant.Gemm) { job.Out.RowStride += 8 }, all},
		"fp32 results":      {shuffled, func(job *quant.Gemm) { job.Out.DType = quant.F32 }, delivery{true, true, false, 128}},
		"misaligned out":    {shuffled, func(job *quant.Gemm) { job.Out.RowStride += 4 }, threadsStore},
		"a bias for each":   {shuffled, func(job *quant.Gemm) { job.Bias = job.Out }, threadsStore},
		"fp32 activations":  {shuffled, func(job *quant.Gemm) { job.X.Data.DType = quant.F32 }, delivery{true, false, false, 256}},
		"misaligned x":      {shuffled, func(job *quant.Gemm) { job.X.Data.RowStride++ }, delivery{true, false, false, 256}},
		"misaligned scales": {nvfp4, func(job *quant.Gemm) { job.W.Scales.RowStride += 8 }, delivery{}},
		"expanded weights":  {nvfp4, func(job *quant.Gemm) { job.W.Data.RowStride = 0 }, delivery{}},
		"repeated batches":  {nvfp4, func(job *quant.Gemm) { job.Batches = 2 }, delivery{}},
		"stacked batches":   {nvfp4, stackTwice, all},
		"ragged batches":    {nvfp4, func(job *quant.Gemm) { job.X.Rows, job.Out.Rows = 2000, 2000; stackTwice(job) }, threadsStore},
		"small AWQ groups":  {awq, func(job *quant.Gemm) { job.W.Group = 64 }, delivery{}},
	} {
		job := c.layer.gemm(2048)
		c.change(job)
		task := denseTask(job)
		o, fast := task.operands()
		problem := task.problem(&o)
		p, fits := plan.LayOut(wide, &problem, plan.Cards["H100"])
		dropNeedlessPrePass(&p, &problem, &task, &o)
		if got := deliveryOf(&p, &task, &o); !fast || !fits || got != c.want {
			t.Errorf("%s: got %#v, want %#v", name, got, c.want)
		}
	}
}

func TestLayoutsAndPackingDoNotChangeThePlan(t *testing.T) {
	planned := map[plan.Problem]bool{}
	for _, l := range []Layer{
		{QuantizeX: true}, {PackedX: true}, {QuantizeX: true, Shuffled: true}, {PackedX: true, Shuffled: true},
	} {
		for _, l.DType = range []quant.DType{quant.BF16, quant.F16, quant.F32} {
			l.N, l.K, l.Format = 4096, 2880, quant.MXFP4
			task := denseTask(l.gemm(33))
			o, fast := task.operands()
			if !fast || o.scaleUnit == 1 {
				t.Fatalf("%+v misses the tensor cores, or gathers its scales", l)
			}
			planned[task.problem(&o)] = true
		}
	}
	if len(planned) != 1 {
		t.Errorf("the planner sees %v", planned)
	}
}
