"""Mirrors aiter.ops."""

from aiter_go._compat import missing_names
from aiter_go.ops import enum, gemm_op_a4w4, quant, shuffle, triton

__all__ = ["enum", "gemm_op_a4w4", "quant", "shuffle", "triton"]
__getattr__ = missing_names(__name__)
