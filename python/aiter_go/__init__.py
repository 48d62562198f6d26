"""4-bit matrix products (MXFP4, NVFP4, AWQ) for PyTorch on NVIDIA GPUs and CPUs, with aiter's MXFP4 API."""

from aiter_go import dtypes, fused_moe, ops, utility
from aiter_go._api import (
    awq_dequantize,
    awq_gemm,
    dequantize,
    dequantize_nvfp4,
    e8m0_shuffle,
    e8m0_unshuffle,
    gemm_a4w4,
    nvfp4_gemv,
    quantize,
    quantize_awq,
    quantize_nvfp4,
    shuffle_weight,
    unshuffle_weight,
    weight_only_gemm,
)
from aiter_go._compat import logger
from aiter_go._compat import missing_names as _missing_names
from aiter_go._dropin import install_as_aiter
from aiter_go._experts import Activation, ExpertWeights, fused_experts, grouped_gemm
from aiter_go._integrations.peft import extend_when_imported as _extend_peft_when_imported
from aiter_go._invariance import batch_invariant
from aiter_go._models.in_transformers import QuantizationConfig, install_in_transformers
from aiter_go._models.load import from_pretrained
from aiter_go._models.optimize import optimize
from aiter_go._models.quantize import quantize_model
from aiter_go._models.save import save_pretrained
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.parallel import ColumnParallelLinear, RowParallelLinear
from aiter_go._nn.precision import set_precision
from aiter_go._plans import precompile, precompile_experts
from aiter_go.ops.enum import ActivationType, QuantType
from aiter_go.ops.gemm_op_a4w4 import gemm_a4w4_asm, gemm_a4w4_blockscale
from aiter_go.ops.moe_op import topk_softmax
from aiter_go.ops.quant import (
    fused_dynamic_mxfp4_quant_moe_sort,
    get_hip_quant,
    get_torch_quant,
    get_triton_quant,
    mxfp4_moe_sort_fwd,
    mxfp4_moe_sort_hip,
    per_1x32_f4_quant,
    per_1x32_f4_quant_hip,
    per_1x32_f4_quant_triton,
    quant_mxfp4_hip,
)
from aiter_go.ops.topk import biased_grouped_topk, grouped_topk

__all__ = [
    "Activation",
    "ActivationType",
    "ColumnParallelLinear",
    "ExpertWeights",
    "QuantType",
    "QuantizationConfig",
    "QuantizedLinear",
    "RowParallelLinear",
    "awq_dequantize",
    "awq_gemm",
    "batch_invariant",
    "biased_grouped_topk",
    "dequantize",
    "dequantize_nvfp4",
    "dtypes",
    "e8m0_shuffle",
    "e8m0_unshuffle",
    "from_pretrained",
    "fused_dynamic_mxfp4_quant_moe_sort",
    "fused_experts",
    "fused_moe",
    "gemm_a4w4",
    "gemm_a4w4_asm",
    "gemm_a4w4_blockscale",
    "get_hip_quant",
    "get_torch_quant",
    "get_triton_quant",
    "grouped_gemm",
    "grouped_topk",
    "install_as_aiter",
    "install_in_transformers",
    "logger",
    "mxfp4_moe_sort_fwd",
    "mxfp4_moe_sort_hip",
    "nvfp4_gemv",
    "ops",
    "optimize",
    "per_1x32_f4_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_f4_quant_triton",
    "precompile",
    "precompile_experts",
    "quant_mxfp4_hip",
    "quantize",
    "quantize_awq",
    "quantize_model",
    "quantize_nvfp4",
    "save_pretrained",
    "set_precision",
    "shuffle_weight",
    "topk_softmax",
    "unshuffle_weight",
    "utility",
    "weight_only_gemm",
]
__getattr__ = _missing_names(__name__)
_extend_peft_when_imported()
