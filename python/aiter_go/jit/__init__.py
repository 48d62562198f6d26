"""Mirrors aiter.jit."""

from aiter_go._compat import missing_names
from aiter_go.jit import core, utils

__all__ = ["core", "utils"]
__getattr__ = missing_names(__name__)
