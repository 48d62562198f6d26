"""aiter's three MXFP4 quantizers, which differ in their rounding, and their getters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aiter_go import _ops, dtypes
from aiter_go._compat import missing_names, refusal
from aiter_go.ops.enum import QuantType

__all__ = [
    "get_hip_quant",
    "get_torch_quant",
    "get_triton_quant",
    "per_1x32_f4_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_f4_quant_triton",
]
__getattr__ = missing_names(__name__)

_ROUNDINGS = {0: "floor", 1: "rceil", 2: "even", 3: "ceil"}
_Quantizer = Callable[..., tuple[Tensor, Any]]


def per_1x32_f4_quant_triton(
    x: Tensor, scale: Tensor | None = None, quant_dtype: torch.dtype = dtypes.fp4x2, shuffle: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns fp4x2 codes and e8m0 scales, rounded "even"."""
    return _quantize(x, scale, quant_dtype, shuffle, "even")


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Returns fp4x2 codes and e8m0 scales, rounded "rceil".

    aiter leaves the rows after `num_rows * num_rows_factor` uninitialised; here all rows are quantized.
    """
    return _quantize(x, scale, quant_dtype, shuffle, "rceil")


def per_1x32_f4_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = dtypes.fp4x2,
    shuffle: bool = False,
    pack_dim: int = -1,
    round_mode: int = 1,
) -> tuple[Tensor, Tensor]:
    """Returns fp4x2 codes and 2-D e8m0 scales. `round_mode` 0 to 3 is "floor", "rceil", "even" or "ceil".

    With `pack_dim=0`, blocks run down the columns of a 2-D `x`, and both results are transposed.
    """
    if not isinstance(round_mode, int) or round_mode not in _ROUNDINGS:
        raise ValueError(f"round_mode is {round_mode!r}, expected 0 (RoundDown), 1 (RoundUp), 2 (Even) or 3 (Ceil)")
    rank = getattr(x, "ndim", 0)
    if pack_dim == 0 and rank == 2:
        q, scales = _quantize(x.T, scale, quant_dtype, shuffle, _ROUNDINGS[round_mode], typed=False)
        return _transposed(q, dtypes.fp4x2), _transposed(scales, dtypes.fp8_e8m0)
    if pack_dim not in (-1, rank - 1):
        raise ValueError(f"pack_dim is {pack_dim!r} and x has {rank} axes, expected -1, or 0 with 2 axes")
    q, scales = _quantize(x, scale, quant_dtype, shuffle, _ROUNDINGS[round_mode])
    return q, scales[None].flatten(0, -2)


def get_triton_quant(qType: QuantType) -> _Quantizer:
    """Returns `per_1x32_f4_quant_triton` for `QuantType.per_1x32`."""
    return _choose(qType, per_1x32_f4_quant_triton)


def get_hip_quant(qType: QuantType) -> _Quantizer:
    """Returns `per_1x32_f4_quant_hip` for `QuantType.per_1x32`."""
    return _choose(qType, per_1x32_f4_quant_hip)


def get_torch_quant(qType: QuantType) -> _Quantizer:
    """Returns `per_1x32_f4_quant` for `QuantType.per_1x32`."""
    return _choose(qType, per_1x32_f4_quant)


def _quantize(
    x: Tensor, scale: Tensor | None, quant_dtype: torch.dtype, shuffle: bool, rounding: str, typed: bool = True
) -> tuple[Tensor, Tensor]:
    if scale is not None:
        raise refusal("a static scale: MXFP4 scales are computed from x, so scale must be None")
    if quant_dtype != dtypes.fp4x2:
        raise refusal(f"quant_dtype={quant_dtype}, only dtypes.fp4x2")
    return _ops.quantize(x, rounding, "shuffled" if shuffle else "plain", typed)


def _transposed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies bytes, as Inductor generates no code for fp4x2. `as_strided` stops it fusing the view into the copy."""
    copy = data.T.contiguous()
    return copy.as_strided(copy.shape, copy.stride()).view(dtype)


def _choose(kind: QuantType, mxfp4: _Quantizer) -> _Quantizer:
    if kind == QuantType.per_1x32:
        return mxfp4
    if kind == QuantType.No:
        return _unquantized
    raise refusal(f"qType={kind!r}, only QuantType.per_1x32 and QuantType.No")


def _unquantized(x: Tensor, *args: object, **options: object) -> tuple[Tensor, None]:
    return x, None
