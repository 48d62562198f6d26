"""Mirrors aiter.ops.flydsl, of which callers of `fused_moe` need one name."""

from aiter_go._compat import missing_names
from aiter_go.ops.flydsl import moe_common

__all__ = ["moe_common"]
__getattr__ = missing_names(__name__)
