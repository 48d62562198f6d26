"""Mirrors aiter.ops.triton.fusions."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.fusions import fused_mul_add

__all__ = ["fused_mul_add"]
__getattr__ = missing_names(__name__)
