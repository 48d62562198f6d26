"""The operators that every public function is a thin translation of. They are torch.ops.aiter_go.*, and private."""

from aiter_go._ops.arguments import as_tensor
from aiter_go._ops.experts import fused_experts, grouped_gemm
from aiter_go._ops.formats import (
    awq_dequantize,
    decode_e2m1,
    decode_e8m0,
    dequantize,
    e8m0_shuffle,
    e8m0_unshuffle,
    gated_quantize,
    norm_quantize,
    quantize,
    quantize_awq,
    quantize_nvfp4,
    round_blocks,
    round_to_e2m1,
    shuffle_weight,
)
from aiter_go._ops.gated import gated_gemm
from aiter_go._ops.products import (
    ACCUMULATE,
    NVFP4,
    QUANTIZE_X,
    W_GROUPED,
    W_SCALE_SHUFFLED,
    W_SHUFFLED,
    X_SCALE_SHUFFLED,
    awq_gemm,
    gemm,
    nvfp4_gemv,
)

__all__ = [
    "ACCUMULATE",
    "NVFP4",
    "QUANTIZE_X",
    "W_GROUPED",
    "W_SCALE_SHUFFLED",
    "W_SHUFFLED",
    "X_SCALE_SHUFFLED",
    "as_tensor",
    "awq_dequantize",
    "awq_gemm",
    "decode_e2m1",
    "decode_e8m0",
    "dequantize",
    "e8m0_shuffle",
    "e8m0_unshuffle",
    "fused_experts",
    "gated_gemm",
    "gated_quantize",
    "gemm",
    "grouped_gemm",
    "norm_quantize",
    "nvfp4_gemv",
    "quantize",
    "quantize_awq",
    "quantize_nvfp4",
    "round_blocks",
    "round_to_e2m1",
    "shuffle_weight",
]
