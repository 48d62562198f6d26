"""Mirrors aiter.jit.utils."""

from aiter_go._compat import missing_names
from aiter_go.jit.utils import chip_info

__all__ = ["chip_info"]
__getattr__ = missing_names(__name__)
