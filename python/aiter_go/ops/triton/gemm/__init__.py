"""Mirrors aiter.ops.triton.gemm."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm import basic

__all__ = ["basic"]
__getattr__ = missing_names(__name__)
