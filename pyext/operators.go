// Package pyext offers package kernels to a caller that speaks in names, numbers, texts and addresses.
//
// A tensor is the address of a DLTensor, and 0 is an absent one. A host is the address of boundary.h's Host; with 0,
// or without its results, an operator only checks its arguments.
package pyext

import "aiter_go/kernels"

// operators has a row for each torch operator of aiter_go._ops. Bind matches their arguments by name.
var operators = map[string]operator{
	"quantize":       define(kernels.Quantize),
	"round_to_e2m1":  define(kernels.RoundToE2M1),
	"gated_quantize": define(kernels.GatedQuantize),
	"norm_quantize":  define(kernels.NormQuantize),
	"quantize_nvfp4": define(kernels.QuantizeNVFP4),
	"quantize_awq":   define(kernels.QuantizeAWQ),
	"round_blocks":   define(kernels.RoundBlocks),

	"dequantize":     define(kernels.Dequantize),
	"decode_e2m1":    define(kernels.DecodeE2M1),
	"decode_e8m0":    define(kernels.DecodeE8M0),
	"awq_dequantize": define(kernels.DequantizeAWQ),

	"shuffle_weight": define(kernels.ShuffleWeight),
	"e8m0_shuffle":   define(kernels.ShuffleScales),
	"e8m0_unshuffle": define(kernels.UnshuffleScales),

	"gemm":          define(kernels.Gemm),
	"batched_gemm":  define(kernels.BatchedGemm),
	"fp8_gemm":      define(kernels.GemmFP8),
	"awq_gemm":      define(kernels.GemmAWQ),
	"gated_gemm":    define(kernels.GatedGemm),
	"nvfp4_gemv":    define(kernels.GemvNVFP4),
	"grouped_gemm":  define(kernels.GroupedGemm),
	"fused_experts": define(kernels.Experts),
}
