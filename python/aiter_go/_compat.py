"""What the aiter-shaped modules share: their options, and errors for all of aiter that aiter_go lacks."""

import logging
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from aiter_go import _ops

logger = logging.getLogger("aiter")  # only the drop-in gives it a handler

ARCH = "gfx950"  # the chip whose API and layouts we offer
_LEAST_SHUFFLED_ROWS = 32
_SEE_TABLE = "It covers aiter's MXFP4 API only: see the compatibility table in docs/compatibility.md."
NOT_PROVIDED = f"aiter_go does not provide it. {_SEE_TABLE}"


def refusal(what: str) -> NotImplementedError:
    """The error for an option that would change the result in a way that we do not implement."""
    return NotImplementedError(f"aiter_go does not support {what}. {_SEE_TABLE}")


def require_even(scaling_mode: str) -> None:
    """aiter rounds to "even" whatever this option says; someone who asks for more should not get that silently."""
    if scaling_mode != "even":
        raise refusal(f"scaling_mode={scaling_mode!r}, only 'even' (aiter_go.quantize has other roundings)")


def scale_layout(shuffle: bool | None, scale_shuffle_padding: bool | None) -> str:
    """The operators' name for what the fused quantizers' two switches ask for."""
    return "shuffled" if shuffle else "padded" if scale_shuffle_padding else "plain"


def preshuffle_flags(x: object) -> int:
    """The layouts that the "preshuffle" products read, given their packed activations."""
    flags = _ops.W_SHUFFLED | _ops.W_GROUPED | _ops.W_SCALE_SHUFFLED
    rows = math.prod(getattr(x, "shape", ())[:-1])  # what has no shape is for the operator to refuse
    return flags | _ops.X_SCALE_SHUFFLED if rows >= _LEAST_SHUFFLED_ROWS else flags


def missing_names(module: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` of an aiter-shaped module."""

    def explain(name: str) -> Any:
        raise AttributeError(f"module {module!r} has no attribute {name!r}: {NOT_PROVIDED}")

    return explain


def also_importable_as(name: str, module: ModuleType) -> None:
    """Gives one module object a second import path."""
    sys.modules[name] = module
