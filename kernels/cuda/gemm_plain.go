package cuda

import (
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

type plainVariant struct {
	epilogue
	Schedule                            plan.Schedule
	Tokens                              int
	xFormat, wFormat                    quant.Format
	xType                               quant.DType
	xScaleLayout, wLayout, wScaleLayout layout
}

var gemmPlainKernel = &family[plainVariant, product]{file: "gemm/gemm_plain"}

// multiplyPlainly launches gemm_plain.cu. For experts, params comes with the routing.
func multiplyPlainly(host backend.Host, t task, params *product) (err error) {
	if t.QuantizeX && t.X.K > 0 {
		packed := *t.Gemm
		if packed.X, err = quantizeAhead(host, &t.X, t.rounding); err != nil {
			return err
		}
		t.Gemm = &packed
	}
	variant := plainVariant{
		t.epilogue(), plan.Batched, 8, t.X.Format, t.W.Format, t.X.Data.DType,
		scaleLayout(&t.X), codeLayout(&t.W), scaleLayout(&t.W),
	}
	if t.stack != nil {
		variant.Schedule, variant.Tokens = plan.PerSlot, 1
	}
	if r, ok := host.(*rehearsal); ok {
		r.plans = append(r.plans, "plain")
	}
	params.describe(&t)
	params.tokenTiles = uint32(quant.CeilDiv(t.Out.Rows, variant.Tokens))
	warps := int(params.batches) * int(params.tokenTiles) * t.Out.Cols
	return run(host, gemmPlainKernel, variant, looping(32*warps), params)
}

func quantizeAhead(host backend.Host, x *quant.Operand, rounding quant.Rounding) (packed quant.Operand, err error) {
	packed = quant.Operand{Format: quant.MXFP4, Rows: x.Rows, K: x.K}
	if packed.Data, err = scratchMatrix(host, quant.U8, x.Rows, x.K/2); err != nil {
		return packed, err
	}
	if packed.Scales, err = scratchMatrix(host, quant.U8, x.Rows, x.Blocks()); err != nil {
		return packed, err
	}
	return packed, Backend{}.Quantize(host, &quant.Quantize{X: x.Data, Codes: packed.Data, Scales: packed.Scales, Rounding: rounding})
}

func scratchMatrix(host backend.Host, dtype quant.DType, rows, cols int) (quant.Matrix, error) {
	memory, err := host.Scratch(rows * cols * dtype.Bytes())
	return quant.NewMatrix(memory, dtype, rows, cols), err
}
