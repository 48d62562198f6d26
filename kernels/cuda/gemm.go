package cuda

import (
	"fmt"
	"strings"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

type gemmVariant struct {
	tiling
	resources
	operands
}

type stageVariant struct {
	activations
	tokens, pieces int
}

type plainVariant struct {
	xFormat, wFormat                    quant.Format
	xType, outType                      quant.DType
	xScaleLayout, wLayout, wScaleLayout layout
}

var (
	gemmKernel      = &family[gemmVariant]{name: "gemm", takesSharedMemory: true}
	stageKernel     = &family[stageVariant]{name: "stage", takesSharedMemory: true}
	gemmPlainKernel = &family[plainVariant]{name: "gemm_plain"}
)

func variantOf(p *plan, o operands) gemmVariant {
	if !p.resident {
		o.activations = activations{} // stage.cu has dealt with them
	}
	if o.wFormat != quant.AWQ && o.wScaleLayout == plain {
		o.scaleUnit = min(o.scaleUnit, p.stageSpans()*scalesInSpan(o.wFormat))
	}
	return gemmVariant{p.tiling, p.resources, o}
}

func stageVariantOf(p *plan, o operands) stageVariant {
	return stageVariant{o.activations, p.tokens, o.pieces}
}

func (v gemmVariant) macros() string {
	text := `#define WEIGHTS_HEADER "weights_fp4.cuh"` + "\n"
	if v.wFormat == quant.AWQ {
		text = `#define WEIGHTS_HEADER "weights_awq.cuh"` + "\n"
	}
	if v.resident {
		text += "#define READS_ACTIVATIONS\n"
	}
	if v.wgmma {
		text += wgmmaMacros(v.tokens, v.mmaType)
	}
	return text
}

// wgmmaMacros spells out wgmma for accumulator.cuh: an asm statement cannot take an array.
func wgmmaMacros(tokens int, dtype quant.DType) string {
	sums := tokens / 2
	var numbers, operands []string
	for i := range sums + 5 {
		numbers = append(numbers, fmt.Sprintf("%%%d", i))
		operands = append(operands, fmt.Sprintf(`"+f"(d[%d])`, i))
	}
	name := map[quant.DType]string{quant.BF16: "bf16", quant.F16: "f16"}[dtype]
	return fmt.Sprintf("#define WGMMA_INSTRUCTION \"wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s {%s}, {%s}, %s, 1, 1, 1, 0;\"\n",
		tokens, name, name, strings.Join(numbers[:sums], ", "), strings.Join(numbers[sums:sums+4], ", "), numbers[sums+4]) +
		fmt.Sprintf("#define WGMMA_SUMS(d) %s\n", strings.Join(operands[:sums], ", "))
}

// Gemm implements backend.Backend.
func (b Backend) Gemm(host backend.Host, job *quant.Gemm) error {
	o, fast := operandsOf(job)
	if !fast {
		return b.gemmPlain(host, job)
	}
	device, err := gpu.Open(host.Device())
	if err != nil {
		return err
	}
	p, err := planFor(device, problemOf(job, o))
	if err != nil {
		return err
	}
	params := productOf(job)
	params.rowTiles, params.tokenTiles, params.stages = uint32(p.rowTiles), uint32(p.tokenTiles), uint32(p.kStages)
	if !p.resident {
		if err := stage(host, p, o, &params); err != nil {
			return err
		}
	}
	launch := ctas(p.ctas, p.threads())
	launch.Cluster, launch.SharedBytes = p.split, p.sharedBytes
	return run(host, gemmKernel, variantOf(p, o), launch, &params)
}

// stage runs the pre-pass, and tells the product where it leaves the activations.
func stage(host backend.Host, p *plan, o operands, product *product) error {
	const threads = 128
	scratch, err := host.Scratch(p.scratchBytes)
	if err != nil {
		return err
	}
	product.staged = address(scratch)
	spans := p.kStages * p.stageSpans()
	ctasInTile := quant.CeilDiv(spans*p.tokens*4, threads)
	params := struct {
		x                                       operand
		batchStrideBytes, scaleBatchStrideBytes int
		staged                                  uintptr
		tokenTiles, spans, ctasInTile           uint32
	}{
		product.x, product.batchStrideBytes.x, product.batchStrideBytes.xScales, product.staged,
		product.tokenTiles, uint32(spans), uint32(ctasInTile),
	}
	launch := ctas(int(product.batches)*p.tokenTiles*ctasInTile, threads)
	return run(host, stageKernel, stageVariantOf(p, o), launch, &params)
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
