"""The operators that quantize, decode and shuffle. Each body allocates the results: see `registry.operator`.

Sizes go to `new_empty` one by one, which is 0.7 us faster than as a tuple.
"""

import math

import torch
from torch import Tensor

from aiter_go._ops.registry import Size, operator

_FP4X2, _E8M0, _U8 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.uint8


def _padded(rows: int, blocks: int) -> tuple[int, int]:
    return (rows + 255) // 256 * 256, (blocks + 7) // 8 * 8


def _mxfp4(x: Tensor, leading: list[int], k: int, scale_layout: str, typed: bool = False) -> tuple[Tensor, Tensor]:
    blocks = (k + 31) // 32
    scale_shape = (*leading, blocks) if scale_layout == "plain" else _padded(math.prod(leading), blocks)
    q = x.new_empty(*leading, k // 2, dtype=_FP4X2 if typed else _U8)
    return q, x.new_empty(*scale_shape, dtype=_E8M0 if typed else _U8)


@operator(results="q scale", python_only="typed")
def quantize(x: Tensor, rounding: str, scale_layout: str, typed: bool) -> tuple[Tensor, Tensor]:
    *leading, k = x.shape
    return _mxfp4(x, leading, k, scale_layout, typed)


@operator()
def round_to_e2m1(x: Tensor) -> Tensor:
    *leading, k = x.shape
    return x.new_empty(*leading, k // 2, dtype=_FP4X2)


@operator(results="q scale")
def gated_quantize(x: Tensor, activation: str, scale_layout: str) -> tuple[Tensor, Tensor]:
    *leading, both = x.shape
    return _mxfp4(x, leading, both // 2, scale_layout)


@operator(results="q scale out1 out2 out_res1", python_only="want_out1")
def norm_quantize(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None,
    x2_weight: Tensor | None,
    x2_epsilon: float,
    res1: Tensor | None,
    scale_layout: str,
    want_out1: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    *leading, k = x1.shape
    likes = x1 if want_out1 else None, x2, res1
    out1, out2, out_res1 = [None if like is None else like.new_empty(*like.shape) for like in likes]
    return *_mxfp4(x1, leading, k, scale_layout), out1, out2, out_res1


@operator(results="q scale found")
def quantize_nvfp4(x: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    *leading, k = x.shape
    q, scale = x.new_empty(*leading, k // 2, dtype=_FP4X2), x.new_empty(*leading, k // 16, dtype=torch.float8_e4m3fn)
    return q, scale, x.new_empty((), dtype=torch.float32) if global_scale is None else None


@operator(results="qweight scales qzeros")
def quantize_awq(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    n, k = weight.shape
    scales = weight.new_empty(k // group_size, n, dtype=torch.float16 if weight.dtype == torch.float32 else None)
    qweight, qzeros = (weight.new_empty(rows, n // 8, dtype=torch.int32) for rows in (k, k // group_size))
    return qweight, scales, qzeros


@operator(results="levels scales zeros losses", python_only="scale_dtype")
def round_blocks(
    w: Tensor,
    importance: Tensor,
    feedback: Tensor | None,
    global_scale: Tensor | None,
    format: str,
    block: int,
    scale_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    k, n = w.shape
    scales = w.new_empty(k // block, n, dtype=scale_dtype)
    return w.new_empty(k, n), scales, w.new_empty(k // block, n), w.new_empty(k // block, n)


@operator({})
def dequantize(q: Tensor, scale: Tensor, global_scale: Tensor | None, flags: int, dtype: torch.dtype) -> Tensor:
    *leading, row_bytes = q.shape
    return q.new_empty(*leading, 2 * row_bytes, dtype=dtype)


@operator({})
def decode_e2m1(x: Tensor) -> Tensor:
    *leading, row_bytes = x.shape
    return x.new_empty(*leading, 2 * row_bytes, dtype=torch.float32)


@operator({})
def decode_e8m0(scale_e8m0_biased: Tensor) -> Tensor:
    return scale_e8m0_biased.new_empty(scale_e8m0_biased.shape, dtype=torch.float32)


@operator({})
def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    k, words = qweight.shape
    return scales.new_empty(k, 8 * words)


@operator({"x": lambda grad, args: shuffle_weight(grad, args.layout, not args.inverse)})
def shuffle_weight(x: Tensor, layout: int, inverse: bool) -> Tensor:
    return x.new_empty(x.shape)


@operator({})
def e8m0_shuffle(names: str, scale: Tensor) -> Tensor:
    return scale.new_empty(*_padded(*scale.shape))


@operator({})
def e8m0_unshuffle(scale: Tensor, rows: Size, cols: Size) -> Tensor:
    return scale.new_empty(rows, cols)
