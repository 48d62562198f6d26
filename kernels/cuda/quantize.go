package cuda

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// scaleForm is what quantized.cuh must know when it is compiled.
type scaleForm struct{ scaled, scalesShuffled bool }

func scaleFormOf(job *quant.Quantize) scaleForm {
	return scaleForm{job.Scales.Present(), job.ScalesShuffled}
}

type quantizeVariant struct {
	scaleForm
	xAccess              access
	lanes, octets, stack int
	gated                bool
	activation           quant.Activation
}

type quantizeParams struct {
	x, gate matrix
	out     quantized
}

type normAccess struct{ x, residual, weight, out, sum access }

type normVariant struct {
	scaleForm
	first, second   normAccess
	threads, octets int
}

type normParams struct {
	first, second norm
	out           quantized
}

type nvfp4Variant struct {
	xAccess access
	measure bool
}

type nvfp4Params struct {
	x                             matrix
	codes, scales, global, maxima uintptr
	blocks, maximaCount           int
}

var (
	quantizeKernel      = &family[quantizeVariant, quantizeParams]{file: "quantize/quantize"}
	normQuantizeKernel  = &family[normVariant, normParams]{file: "quantize/norm_quantize"}
	quantizeNVFP4Kernel = &family[nvfp4Variant, nvfp4Params]{file: "quantize/quantize_nvfp4"}
)

type rounding struct{ carry, leastScale uint32 }

type quantized struct {
	codes, scales                         uintptr
	rounding                              rounding
	rows, k, blocks, scaleRows, scaleCols uint32
}

func quantizedOf(job *quant.Quantize) quantized {
	k := 2 * job.Codes.Cols
	return quantized{
		codes: address(job.Codes.Data), scales: address(job.Scales.Data),
		rounding: rounding{job.Rounding.Carry(), uint32(job.Rounding.LeastScale())},
		rows:     uint32(job.Codes.Rows), k: uint32(k), blocks: uint32(quant.CeilDiv(k, quant.MXBlock)),
		scaleRows: uint32(job.Scales.Rows), scaleCols: uint32(job.Scales.Cols),
	}
}

// paddingThreads is enough threads to clear the padding of the scales with a few stores each.
func (q *quantized) paddingThreads() int { return int(q.scaleCols) * 16 }

// manyOctets is where several waves of CTAs begin, so that more loads in flight gain more than a longer thread loses.
const manyOctets = 1 << 19

func runQuantize(host backend.Host, job *quant.Quantize, variant quantizeVariant, x, gate *quant.Matrix) error {
	params := quantizeParams{matrixOf(x), matrixOf(gate), quantizedOf(job)}
	rows, blocks := int(params.out.rows), int(params.out.blocks)
	variant.scaleForm, variant.xAccess = scaleFormOf(job), floatAccess(x)
	variant.lanes, variant.octets, variant.stack = 4, 1, 1
	if 4*rows*blocks >= manyOctets && blocks >= 16 { // shorter rows would leave too much of their last run empty
		variant.lanes, variant.octets = 8, 4
		if job.ScalesShuffled && rows >= 32 {
			variant.stack = 4
		}
	}
	runs := quant.RoundUp(rows, variant.stack) * quant.CeilDiv(4*blocks, variant.lanes*variant.octets)
	threads := max(runs*variant.lanes, params.out.paddingThreads())
	return run(host, quantizeKernel, variant, threadEach(threads), &params)
}

// Quantize implements backend.Backend.
func (Backend) Quantize(host backend.Host, job *quant.Quantize) error {
	return runQuantize(host, job, quantizeVariant{}, &job.X, &quant.Matrix{})
}

// GatedQuantize implements backend.Backend.
func (Backend) GatedQuantize(host backend.Host, job *quant.GatedQuantize) error {
	gate := job.X
	gate.Cols /= 2
	x := gate
	x.Data = gate.From(0, gate.Cols) // vector access to this half implies it for the other
	return runQuantize(host, &job.Quantize, quantizeVariant{gated: true, activation: job.Activation}, &x, &gate)
}

type norm struct {
	x, residual, weight, out, sum matrix
	epsilon                       float32
}

func normOf(n *quant.Norm) (norm, normAccess) {
	x, residual, weight, out, sum := &n.X, &n.Residual, &n.Weight, &n.Out, &n.Sum
	return norm{matrixOf(x), matrixOf(residual), matrixOf(weight), matrixOf(out), matrixOf(sum), n.Epsilon},
		normAccess{floatAccess(x), floatAccess(residual), floatAccess(weight), floatAccess(out), floatAccess(sum)}
}

// NormQuantize implements backend.Backend.
func (Backend) NormQuantize(host backend.Host, job *quant.NormQuantize) error {
	variant := normVariant{scaleForm: scaleFormOf(&job.Quantize)}
	var params normParams
	params.first, variant.first = normOf(&job.First)
	params.second, variant.second = normOf(&job.Second)
	params.out = quantizedOf(&job.Quantize)
	octets := 4 * int(params.out.blocks)
	variant.threads, variant.octets = ctaThreads, min(quant.CeilDiv(octets, ctaThreads), 4)
	if octets <= 64 {
		variant.threads = 64
	}
	count := max(job.Codes.Rows, params.out.paddingThreads()/variant.threads)
	return run(host, normQuantizeKernel, variant, ctas(count, variant.threads), &params)
}

// QuantizeNVFP4 implements backend.Backend.
func (Backend) QuantizeNVFP4(host backend.Host, job *quant.QuantizeNVFP4) error {
	params := nvfp4Params{
		x: matrixOf(&job.X), blocks: job.X.Rows * job.X.Cols / quant.NVBlock,
		codes: address(job.Codes.Data), scales: address(job.Scales.Data), global: address(job.Global.Data),
	}
	// Every CTA of the second launch reads every maximum of the first, so there are few.
	launch := looping(min(params.blocks, 1024*ctaThreads))
	variant := nvfp4Variant{xAccess: max(floatAccess(&job.X), access(job.X.DType))}
	if job.FindGlobal {
		params.maximaCount = launch.Grid[0]
		maxima, err := host.Scratch(4 * params.maximaCount)
		if err != nil {
			return err
		}
		params.maxima = address(maxima)
		if err := run(host, quantizeNVFP4Kernel, nvfp4Variant{variant.xAccess, true}, launch, &params); err != nil {
			return err
		}
	}
	return run(host, quantizeNVFP4Kernel, variant, launch, &params)
}
