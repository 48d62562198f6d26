package cuda

import (
	"fmt"
	"strings"
	"unsafe"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

type gemmVariant struct {
	tiling
	resources
	operands
	delivery
}

// arguments mirrors gemm.cu's. The driver reads only as much of it as a variant takes.
type arguments struct {
	product
	_    [(64 - unsafe.Sizeof(product{})%64) % 64]byte
	maps tensorMaps
}

type stageVariant struct {
	activations
	tokens, pieces int
	fp8            bool
	wScaleLayout   layout // FP8 only
}

type plainVariant struct {
	xFormat, wFormat                    quant.Format
	xType, outType                      quant.DType
	xScaleLayout, wLayout, wScaleLayout layout
}

var (
	gemmKernel      = &family[gemmVariant]{name: "gemm", takesSharedMemory: true}
	stageKernel     = &family[stageVariant]{name: "stage", takesSharedMemory: true}
	stageFP8Kernel  = &family[stageVariant]{name: "stage_fp8"}
	gemmPlainKernel = &family[plainVariant]{name: "gemm_plain"}
)

func variantOf(p *plan, job *quant.Gemm, o operands) gemmVariant {
	d := deliveryOf(p, job, o)
	if !p.resident && !d.overlapped {
		o.activations = activations{} // stage.cu has dealt with them
	}
	if o.wFormat != quant.AWQ && o.wScaleLayout == plain {
		o.scaleUnit = min(o.scaleUnit, p.kWarps*scalesInSpan(o.wFormat))
	}
	return gemmVariant{p.tiling, p.resources, o, d}
}

func stageOf(p *plan, o operands) (*family[stageVariant], stageVariant) {
	if p.fp8 {
		return stageFP8Kernel, stageVariant{o.activations, p.tokens, o.pieces, true, o.wScaleLayout}
	}
	return stageKernel, stageVariant{o.activations, p.tokens, o.pieces, false, plain}
}

func (v gemmVariant) macros() string {
	decoder, instruction := v.wFormat.String(), "k16.f32.bf16.bf16 %s, 0"
	switch {
	case v.fp8:
		decoder, instruction = "fp8", "k32.f32.e4m3.e4m3 %s"
	case v.mmaType == quant.F16:
		instruction = "k16.f32.f16.f16 %s, 0"
	}
	text := fmt.Sprintf("#define WEIGHTS_HEADER \"weights_%s.cuh\"\n", decoder)
	if v.wgmma {
		text += wgmmaMacros(v.tokens, instruction)
	}
	return text
}

// wgmmaMacros spells out wgmma for accumulator.cuh: an asm statement cannot take an array.
func wgmmaMacros(tokens int, instruction string) string {
	sums := tokens / 2
	var numbers, operands []string
	for i := range sums + 5 {
		numbers = append(numbers, fmt.Sprintf("%%%d", i))
		operands = append(operands, fmt.Sprintf(`"+f"(d[%d])`, i))
	}
	arguments := fmt.Sprintf("{%s}, {%s}, %s, 1, 1, 1",
		strings.Join(numbers[:sums], ", "), strings.Join(numbers[sums:sums+4], ", "), numbers[sums+4])
	return fmt.Sprintf("#define WGMMA_INSTRUCTION \"wgmma.mma_async.sync.aligned.m64n%d%s;\"\n#define WGMMA_SUMS(d) %s\n",
		tokens, fmt.Sprintf(instruction, arguments), strings.Join(operands[:sums], ", "))
}

// Gemm implements backend.Backend.
func (b Backend) Gemm(host backend.Host, job *quant.Gemm) error {
	if err := refuseEpilogue(job); err != nil {
		return err
	}
	o, fast := operandsOf(job)
	if !fast {
		return b.gemmPlain(host, job)
	}
	device, err := gpu.OpenFor(host.Device(), host.Stream())
	if err != nil {
		return err
	}
	p, err := planFor(device, problemOf(job, o))
	if err != nil {
		return err
	}
	variant, params := variantOf(&p, job, o), arguments{product: productOf(job)}
	params.follow(&p, variant.delivery)
	if variant.mapped {
		if err := params.maps.fill(device, job, p.rows(), variant.boxTokens); err != nil {
			return err
		}
	}
	if !p.resident {
		if err := stage(host, &p, o, &params.product); err != nil {
			return err
		}
	}
	launch := ctas(p.ctas, p.threads())
	if !p.persistent() {
		launch.Grid = [3]int{p.tokenTiles * p.split, p.rowTiles, int(params.batches)}
	}
	launch.Cluster, launch.SharedBytes = p.split, p.sharedBytes
	return run(host, gemmKernel, variant, launch, &params)
}

// stage runs the pre-pass, and tells the product where it leaves its results.
func stage(host backend.Host, p *plan, o operands, params *product) error {
	layout := p.scratch()
	scratch, err := host.Scratch(layout.bytes)
	if err != nil {
		return err
	}
	at := func(offset int) uintptr { return address(scratch) + uintptr(offset) }
	params.staged, params.relayedSums, params.relayFlags = at(0), at(layout.relayedSums), at(layout.relayFlags)
	params.tokenFactors, params.rowScales = at(layout.tokenFactors), at(layout.rowScales)
	params.stagingCounts, params.counters = at(layout.stagingCounts), uint32(layout.tokenFactors-layout.relayFlags)/4
	launch := ctas(int(params.batches*params.headTiles)*quant.CeilDiv(int(params.headSpans)*p.tokens*4, 128), 128)
	if p.fp8 {
		threads := min(max(quant.RoundUp(4*int(params.spans), 32), 128), ctaThreads)
		launch = ctas(quant.CeilDiv(int(params.w.rows), 32)+int(params.x.rows), threads)
	}
	kernel, variant := stageOf(p, o)
	return run(host, kernel, variant, launch, params)
}

func plainVariantOf(job *quant.Gemm) plainVariant {
	return plainVariant{
		job.X.Format, job.W.Format, job.X.Data.DType, job.Out.DType,
		scaleLayout(&job.X), codeLayout(&job.W), scaleLayout(&job.W),
	}
}

func (b Backend) gemmPlain(host backend.Host, job *quant.Gemm) error {
	if job.QuantizeX && job.X.K > 0 {
		scratch, err := host.Scratch(job.QuantizedBytes())
		if err != nil {
			return err
		}
		quantize, packed := job.Quantized(scratch)
		if err := b.Quantize(host, &quantize); err != nil {
			return err
		}
		job = &packed
	}
	params := productOf(job)
	warps := int(params.batches) * quant.CeilDiv(job.X.Rows, 8) * job.W.Rows
	return run(host, gemmPlainKernel, plainVariantOf(job), looping(32*warps), &params)
}
