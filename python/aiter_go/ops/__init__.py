"""Mirrors aiter.ops."""

from aiter_go._compat import missing_names
from aiter_go.ops import enum, flydsl, gemm_op_a4w4, moe_op, quant, shuffle, topk, triton

__all__ = ["enum", "flydsl", "gemm_op_a4w4", "moe_op", "quant", "shuffle", "topk", "triton"]
__getattr__ = missing_names(__name__)
