"""Mirrors aiter.ops.triton.gemm."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm import basic, batched, fused

__all__ = ["basic", "batched", "fused"]
__getattr__ = missing_names(__name__)
