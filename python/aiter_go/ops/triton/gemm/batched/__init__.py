"""Mirrors aiter.ops.triton.gemm.batched."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm.batched import (
    batched_gemm_a16wfp4,
    batched_gemm_afp4wfp4,
    batched_gemm_afp4wfp4_pre_quant,
)

__all__ = ["batched_gemm_a16wfp4", "batched_gemm_afp4wfp4", "batched_gemm_afp4wfp4_pre_quant"]
__getattr__ = missing_names(__name__)
