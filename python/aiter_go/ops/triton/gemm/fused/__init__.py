"""Mirrors aiter.ops.triton.gemm.fused."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm.fused import (
    fused_gemm_afp4wfp4_a16w16,
    fused_gemm_afp4wfp4_mul_add,
    fused_gemm_afp4wfp4_split_cat,
)

__all__ = ["fused_gemm_afp4wfp4_a16w16", "fused_gemm_afp4wfp4_mul_add", "fused_gemm_afp4wfp4_split_cat"]
__getattr__ = missing_names(__name__)
