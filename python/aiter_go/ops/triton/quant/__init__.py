"""Mirrors aiter.ops.triton.quant."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.quant.fused_mxfp4_quant import (
    fused_dynamic_mxfp4_quant_moe_sort,
    fused_flatten_mxfp4_quant,
    fused_reduce_act_mul_and_mxfp4_quant,
    fused_reduce_rms_mxfp4_quant,
    fused_rms_mxfp4_quant,
)
from aiter_go.ops.triton.quant.quant import dynamic_mxfp4_quant, dynamic_nvfp4_quant

__all__ = [
    "dynamic_mxfp4_quant",
    "dynamic_nvfp4_quant",
    "fused_dynamic_mxfp4_quant_moe_sort",
    "fused_flatten_mxfp4_quant",
    "fused_reduce_act_mul_and_mxfp4_quant",
    "fused_reduce_rms_mxfp4_quant",
    "fused_rms_mxfp4_quant",
]
__getattr__ = missing_names(__name__)
