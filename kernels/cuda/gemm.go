package cuda

import (
	"fmt"
	"strings"
	"unsafe"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

type gemmVariant struct {
	plan.Tiling
	plan.Resources
	operands
	delivery
	routingIsSettled bool // see token_tile.cuh
}

// productWithMaps is for the variants that use TMA. The others take only the product, which launches faster.
type productWithMaps struct {
	product
	_    [(64 - unsafe.Sizeof(product{})%64) % 64]byte
	maps tensorMaps
}

type prepareVariant struct {
	activations
	Schedule plan.Schedule
	Tokens   int
	FP8      bool
	KInOrder bool
	// For FP8 alone.
	wScaleLayout layout
	lines
}

var gemmConstants = map[string]any{
	"SPAN": plan.Span, "PRODUCERS": plan.Producers, "MAX_BUFFERS": plan.MaxBuffers, "PANEL_SPANS": plan.PanelSpans,
}

var (
	gemmKernel       = &family[gemmVariant, product]{file: "gemm/gemm", takesSharedMemory: true, shared: gemmConstants}
	gemmTMAKernel    = &family[gemmVariant, productWithMaps]{file: "gemm/gemm", takesSharedMemory: true, shared: gemmConstants}
	prepareKernel    = &family[prepareVariant, product]{file: "gemm/activations/prepare", takesSharedMemory: true}
	prepareFP8Kernel = &family[prepareVariant, product]{file: "gemm/activations/prepare_fp8"}
)

func variantOf(p *plan.Plan, t *task, o *operands) gemmVariant {
	v := gemmVariant{Tiling: p.Tiling, Resources: p.Resources, operands: *o, delivery: deliveryOf(p, t, o)}
	if !p.Resident && !v.overlapped {
		v.activations = activations{} // prepare.cu has dealt with them
	}
	if v.wFormat.Traits().FP4 && v.wScaleLayout == plain {
		v.scaleUnit = min(v.scaleUnit, p.KWarps*plan.ScalesInSpan(v.wFormat))
	}
	return v
}

func (v gemmVariant) macros() string {
	decoder, instruction := v.wFormat.String(), "k16.f32.bf16.bf16 %s, 0"
	switch {
	case v.FP8:
		decoder, instruction = "fp8", "k32.f32.e4m3.e4m3 %s"
	case v.mmaType == quant.F16:
		instruction = "k16.f32.f16.f16 %s, 0"
		if v.wFormat.Traits().Scales == quant.E8M0Scales { // their range is too wide for it
			decoder += "_f16"
		}
	}
	text := fmt.Sprintf("#define WEIGHTS_HEADER \"gemm/weights/%s.cuh\"\n", decoder)
	if v.WGMMA {
		text += wgmmaMacros(v.Tokens, v.Widths, instruction)
	}
	return text
}

// wgmmaMacros spells out wgmma for accumulator.cuh, at each width: an asm statement cannot take an array.
func wgmmaMacros(tokens, widths int, instruction string) string {
	var numbers, operands, cases []string
	for i := range tokens/2 + 5 {
		numbers = append(numbers, fmt.Sprintf("%%%d", i))
		operands = append(operands, fmt.Sprintf(`"+f"(d[%d])`, i))
	}
	for width := tokens; width > 0; width -= tokens / widths {
		sums := width / 2
		arguments := fmt.Sprintf("{%s}, {%s}, %s, 1, 1, 1",
			strings.Join(numbers[:sums], ", "), strings.Join(numbers[sums:sums+4], ", "), numbers[sums+4])
		cases = append(cases, fmt.Sprintf(
			`if constexpr (n == %d) asm volatile("wgmma.mma_async.sync.aligned.m64n%[1]d%s;" : %s : __VA_ARGS__)`,
			width, fmt.Sprintf(instruction, arguments), strings.Join(operands[:sums], ", ")))
	}
	return fmt.Sprintf("#define WGMMA_OF_WIDTH(n, d, ...) %s\n#define WGMMA_SUMS(d) %s\n",
		strings.Join(cases, "; else "), strings.Join(operands[:tokens/2], ", "))
}

// Gemm implements backend.Backend.
func (Backend) Gemm(host backend.Host, job *quant.Gemm) error {
	t := denseTask(job)
	var params productWithMaps
	o, fast := t.operands()
	if !fast && job.QuantizeX && job.Batches > 1 { // quantizeAhead takes one matrix
		for i := range job.Batches {
			one := job.Batch(i)
			if err := multiplyPlainly(host, denseTask(&one), &params.product); err != nil {
				return err
			}
		}
		return nil
	} else if !fast {
		return multiplyPlainly(host, t, &params.product)
	}
	var plans [1]plan.Plan
	problems := []plan.Problem{t.problem(&o)}
	if _, err := choosePlans(host, plans[:], problems); err != nil {
		return err
	}
	dropNeedlessPrePass(&plans[0], &problems[0], &t, &o)
	var scratch []byte
	if bytes := plans[0].Scratch().Bytes; bytes > 0 {
		var err error
		if scratch, err = host.Scratch(bytes); err != nil {
			return err
		}
	}
	return multiply(host, &t, &o, &plans[0], scratch, &params)
}

// multiply launches the pre-pass, if any, and gemm.cu. For experts, params comes with the routing.
func multiply(host backend.Host, t *task, o *operands, p *plan.Plan, scratch []byte, params *productWithMaps) error {
	variant := variantOf(p, t, o)
	variant.routingIsSettled = p.Schedule != plan.Batched && (t.isSecond || !p.Resident)
	if r, ok := host.(*rehearsal); ok {
		r.plans = append(r.plans, fmt.Sprint(p.String(), " ", variant.delivery))
	}
	params.describe(t)
	params.follow(p, variant.delivery)
	if variant.usesTMA {
		if err := params.maps.fill(host, t, p, variant.delivery); err != nil {
			return err
		}
	}
	params.useScratch(p.Scratch(), address(scratch))
	if p.HasPrePass() {
		if err := prepare(host, p, o, &params.product); err != nil {
			return err
		}
	}
	launch := gpu.Launch{Grid: p.Grid(), Threads: p.Threads(), Cluster: p.Split, SharedBytes: p.SharedBytes}
	if variant.usesTMA {
		return run(host, gemmTMAKernel, variant, launch, params)
	}
	return run(host, gemmKernel, variant, launch, &params.product)
}

func prepare(host backend.Host, p *plan.Plan, o *operands, params *product) error {
	variant := prepareVariant{activations: o.activations, Schedule: p.Schedule, Tokens: p.Tokens, KInOrder: p.KInOrder}
	if p.FP8 {
		variant.FP8, variant.wScaleLayout, variant.lines = true, o.wScaleLayout, o.lines
		threads := min(max(quant.RoundUp(4*int(params.spans), 32), 128), ctaThreads)
		launch := ctas(quant.CeilDiv(int(params.w.rows), 32)+int(params.x.rows), threads)
		return run(host, prepareFP8Kernel, variant, launch, params)
	}
	ctasInTile := quant.CeilDiv(int(params.headSpans)*p.Tokens*4, 128)
	return run(host, prepareKernel, variant, ctas(int(params.headTiles)*ctasInTile, 128), params)
}
