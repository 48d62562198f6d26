"""aiter's names for torch dtypes, and its parsers for scripts' options."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from aiter_go._compat import missing_names

__all__ = [
    "bf16",
    "d_dtypes",
    "fp4x2",
    "fp8",
    "fp8_e8m0",
    "fp16",
    "fp32",
    "get_dtype_fp8",
    "i4x2",
    "i8",
    "i16",
    "i32",
    "i64",
    "str2ActivationType",
    "str2Dtype",
    "str2bool",
    "str2tuple",
    "u8",
    "u32",
    "u64",
]
__getattr__ = missing_names(__name__)

fp4x2 = torch.float4_e2m1fn_x2
fp8_e8m0 = torch.float8_e8m0fnu
fp8 = torch.float8_e4m3fn
bf16 = torch.bfloat16
fp16 = torch.float16
fp32 = torch.float32
u8 = torch.uint8
u32 = torch.uint32
u64 = torch.uint64
i4x2 = torch.int4  # type: ignore[attr-defined]
i8 = torch.int8
i16 = torch.int16
i32 = torch.int32
i64 = torch.int64

d_dtypes = {name: value for name, value in globals().items() if isinstance(value, torch.dtype)}


def get_dtype_fp8() -> torch.dtype:
    return fp8


def _choose(word: str, choices: dict[str, Any]) -> Any:
    for name, value in choices.items():
        if name.lower() == word.lower():
            return value
    raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(choices)}")


def _one_or_tuple(text: str, parse: Callable[[str], Any]) -> Any:
    values = tuple(map(parse, filter(None, map(str.strip, text.strip("()").split(",")))))
    return values[0] if len(values) == 1 and "," not in text else values


def str2bool(v: str | bool) -> bool:
    yes, no = dict.fromkeys(["true", "t", "yes", "y", "1"], True), dict.fromkeys(["false", "f", "no", "n", "0"], False)
    return _choose(str(v), yes | no)


def str2tuple(v: str) -> int | tuple[int, ...]:
    """Reads "4" as an int, and "4," or "(4, 8)" as a tuple."""
    try:
        return _one_or_tuple(v, int)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{v!r} is not whole numbers between commas") from None


def str2Dtype(v: str) -> Any:
    """Reads names of dtypes or of QuantTypes, or "none", as `str2tuple` reads numbers."""
    from aiter_go.ops.enum import QuantType  # its package imports this module

    return _one_or_tuple(v, lambda word: _choose(word, {"none": None, **d_dtypes, **QuantType.__members__}))


def str2ActivationType(s: str) -> Any:
    from aiter_go.ops.enum import ActivationType

    return _choose(s, dict(ActivationType.__members__))
