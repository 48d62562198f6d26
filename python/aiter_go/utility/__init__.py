"""Mirrors aiter.utility."""

from aiter_go import dtypes
from aiter_go._compat import also_importable_as, missing_names
from aiter_go.utility import fp4_utils, mx_types

__all__ = ["dtypes", "fp4_utils", "mx_types"]
__getattr__ = missing_names(__name__)

also_importable_as(f"{__name__}.dtypes", dtypes)
