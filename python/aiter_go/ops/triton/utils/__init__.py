"""Mirrors aiter.ops.triton.utils."""

from aiter_go._compat import missing_names
from aiter_go.ops.triton.utils import gemm_config_utils, shuffle, types

__all__ = ["gemm_config_utils", "shuffle", "types"]
__getattr__ = missing_names(__name__)
