"""Mirrors aiter.ops.triton.utils._triton."""

from aiter_go._compat import missing_names

__getattr__ = missing_names(__name__)
