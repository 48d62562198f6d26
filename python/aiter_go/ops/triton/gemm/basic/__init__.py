"""Mirrors aiter.ops.triton.gemm.basic."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm.basic import (
    gemm_a8wfp4,
    gemm_a16w16,
    gemm_a16w16_atomic,
    gemm_a16wfp4,
    gemm_afp4wfp4,
    gemm_afp4wfp4_pre_quant_atomic,
)

__all__ = [
    "gemm_a8wfp4",
    "gemm_a16w16",
    "gemm_a16w16_atomic",
    "gemm_a16wfp4",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_pre_quant_atomic",
]
__getattr__ = missing_names(__name__)
