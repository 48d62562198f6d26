package cuda

import (
	"testing"

	"aiter_go/quant"
)

func TestDeliveryFollowsTheLayouts(t *testing.T) {
	wide := tiling{wgmma: true, tokens: 256, rowWarps: 8, kWarps: 1, split: 1, laneRows: 2, ctasInSM: 1}
	shuffled, nvfp4 := fused(4096, 4096), Layer{N: 4096, K: 4096, Format: quant.NVFP4, DType: quant.BF16}
	awq := Layer{N: 4096, K: 4096, Format: quant.AWQ, Group: 128, DType: quant.F16}
	all, direct := delivery{true, true, 256}, delivery{true, true, 0}
	for name, c := range map[string]struct {
		layer  Layer
		change func(job *quant.Gemm)
		want   delivery
	}{
		"shuffled":          {shuffled, func(*quant.Gemm) {}, all},
		"plain":             {nvfp4, func(*quant.Gemm) {}, all},
		"AWQ":               {awq, func(*quant.Gemm) {}, all},
		"wider out":         {shuffled, func(job *quant.Gemm) { job.Out.RowStride += 8 }, all},
		"fp32 results":      {shuffled, func(job *quant.Gemm) { job.Out.DType = quant.F32 }, delivery{true, true, 128}},
		"misaligned out":    {shuffled, func(job *quant.Gemm) { job.Out.RowStride += 4 }, direct},
		"a bias for each":   {shuffled, func(job *quant.Gemm) { job.Bias = job.Out }, direct},
		"fp32 activations":  {shuffled, func(job *quant.Gemm) { job.X.Data.DType = quant.F32 }, delivery{true, false, 256}},
		"misaligned x":      {shuffled, func(job *quant.Gemm) { job.X.Data.RowStride++ }, delivery{true, false, 256}},
		"misaligned scales": {nvfp4, func(job *quant.Gemm) { job.W.Scales.RowStride += 8 }, delivery{}},
		"expanded weights":  {nvfp4, func(job *quant.Gemm) { job.W.Data.RowStride = 0 }, delivery{}},
		"batches":           {nvfp4, func(job *quant.Gemm) { job.Batches = 2 }, delivery{}},
		"small AWQ groups":  {awq, func(job *quant.Gemm) { job.W.Group = 64 }, delivery{}},
	} {
		job := c.layer.job(2048)
		c.change(job)
		o, fast := operandsOf(job)
		problem := problemOf(job, o)
		p, fits := layOut(wide, &problem, h100.Limits)
		if got := deliveryOf(&p, job, o); !fast || !fits || got != c.want {
			t.Errorf("%s: got %#v, want %#v", name, got, c.want)
		}
	}
}

func TestSwizzledBoxesAreAligned(t *testing.T) {
	for _, tiling := range tilings() {
		problem := mxfp4(4096, 4096, 4096)
		problem.mayUseFP8 = true
		p, fits := layOut(tiling, &problem, h100.Limits)
		if !fits || !p.mappable() {
			continue
		}
		if p.weightStageBytes%1024 != 0 || p.xStageBytes%1024 != 0 {
			t.Errorf("%v has slots of %d and %d bytes", tiling, p.weightStageBytes, p.xStageBytes)
		}
	}
}
