"""The FP8 types of a gfx950, and aiter's spellings of dtypes."""

import torch

from aiter_go._compat import missing_names

__all__ = ["e4m3_dtype", "e5m2_dtype", "get_dtype_max", "get_fp8_dtypes", "get_fp8_e4m3_dtype", "str_to_torch_dtype"]
__getattr__ = missing_names(__name__)

e5m2_dtype, e4m3_dtype = torch.float8_e5m2, torch.float8_e4m3fn

_SHORT_NAMES = {
    torch.float32: ["fp32"],
    torch.bfloat16: ["bf16"],
    torch.float16: ["fp16"],
    e5m2_dtype: ["fp8e5m2", "e5m2fnuz"],
    e4m3_dtype: ["fp8e4m3", "e4m3fnuz"],
    torch.uint8: ["mxfp4_e2m1"],
}
str_to_torch_dtype = {
    name: dtype
    for dtype in (*_SHORT_NAMES, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8)
    for name in (str(dtype).removeprefix("torch."), *_SHORT_NAMES.get(dtype, ()))
}


def get_fp8_dtypes() -> tuple[torch.dtype, torch.dtype]:
    return e5m2_dtype, e4m3_dtype


def get_fp8_e4m3_dtype() -> torch.dtype:
    return e4m3_dtype


def get_dtype_max(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
