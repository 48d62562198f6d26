"""aiter's MXFP4 quantizers, which differ in their rounding and layouts, and their getters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aiter_go import _composed, _ops, dtypes
from aiter_go._compat import missing_names, refusal
from aiter_go.ops import shuffle as _shuffle
from aiter_go.ops.enum import QuantType

__all__ = [
    "fused_dynamic_mxfp4_quant_moe_sort",
    "get_hip_quant",
    "get_torch_quant",
    "get_triton_quant",
    "mxfp4_moe_sort_fwd",
    "mxfp4_moe_sort_hip",
    "per_1x32_f4_quant",
    "per_1x32_f4_quant_hip",
    "per_1x32_f4_quant_triton",
    "quant_mxfp4_hip",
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
    rounding, rank = _rounding(round_mode), getattr(x, "ndim", 0)
    if pack_dim == 0 and rank == 2:
        q, scales = _quantize(x.T, scale, quant_dtype, shuffle, rounding, typed=False)
        return _transposed(q, dtypes.fp4x2), _transposed(scales, dtypes.fp8_e8m0)
    if pack_dim not in (-1, rank - 1):
        raise ValueError(f"pack_dim is {pack_dim!r} and x has {rank} axes, expected -1, or 0 with 2 axes")
    q, scales = _quantize(x, scale, quant_dtype, shuffle, rounding)
    return q, scales[None].flatten(0, -2)


def quant_mxfp4_hip(
    x: Tensor,
    group_size: int = 32,
    round_mode: int = 1,
    e8m0_shuffle: bool = False,
    a16w4_shuffle: bool = False,
    gate_up: bool = False,
    shuffle_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns fp4x2 codes and e8m0 scales of `x` [N, K], with `round_mode` as for `per_1x32_f4_quant`.

    `e8m0_shuffle` lays the scales out for `gemm_a4w4`, and `a16w4_shuffle` as `shuffle_scale_a16w4` does for one
    expert with this `gate_up`. `shuffle_weight` gives the codes the layout that goes with them.
    """
    if group_size != 32:
        raise refusal(f"group_size={group_size!r}, only 32")
    if e8m0_shuffle and a16w4_shuffle:
        raise ValueError("e8m0_shuffle and a16w4_shuffle are both set, expected at most one layout")
    if shuffle_weight and not (e8m0_shuffle or a16w4_shuffle):
        raise ValueError("shuffle_weight is set, expected e8m0_shuffle or a16w4_shuffle with it")
    q, scale = _ops.quantize(x, _rounding(round_mode), "shuffled" if e8m0_shuffle else "plain", True)
    if a16w4_shuffle:
        scale = _shuffle.shuffle_scale_a16w4(scale, 1, gate_up)
    if shuffle_weight:
        q = _shuffle.shuffle_weight(q, is_guinterleave=a16w4_shuffle, gate_up=gate_up)
    return q, scale


def mxfp4_moe_sort_fwd(scale: Tensor, sorted_ids: Tensor, num_valid_ids: Tensor, token_num: int, cols: int) -> Tensor:
    """`moe_mxfp4_sort` for the scales of `cols` values in a row, with a row for each token or for each slot."""
    scale = _composed.scale_bytes("scale", scale)
    if scale.dim() < 2 or scale.shape[-1] != (cols + 31) // 32:
        raise ValueError(f"scale has shape {list(scale.shape)}, expected rows of {(cols + 31) // 32} for cols={cols}")
    scale = scale.flatten(0, -2)
    return _composed.sort_scales(scale, sorted_ids, num_valid_ids, token_num, max(len(scale) // max(token_num, 1), 1))


def mxfp4_moe_sort_hip(
    out_scale: Tensor, scale: Tensor, sorted_ids: Tensor, num_valid_ids: Tensor, token_num: int, cols: int
) -> None:
    """`mxfp4_moe_sort_fwd` into `out_scale`."""
    out = _composed.scale_bytes("out_scale", out_scale)
    result = mxfp4_moe_sort_fwd(scale, sorted_ids, num_valid_ids, token_num, cols)
    if out.shape != result.shape:
        raise ValueError(f"out_scale has shape {list(out.shape)}, expected {list(result.shape)}")
    out.copy_(result.view(dtypes.u8))


def fused_dynamic_mxfp4_quant_moe_sort(
    input: Tensor,
    sorted_ids: Tensor,
    num_valid_ids: Tensor,
    token_num: int,
    topk: int,
    block_size: int,
    num_rows: Tensor | None = None,
    group_size: int = 32,
    sorted_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`per_1x32_f4_quant_hip` of a row for each token or for each slot, and `mxfp4_moe_sort_fwd` of its scales."""
    if group_size != 32 or sorted_weights is not None:
        raise refusal("sorted_weights, or a group_size other than 32")
    x = _ops.as_tensor("input", input)[None].flatten(0, -2)
    q, scale = _ops.quantize(x, "rceil", "plain", True)
    return q, mxfp4_moe_sort_fwd(scale, sorted_ids, num_valid_ids, token_num, x.shape[1])


def get_triton_quant(qType: QuantType) -> _Quantizer:
    """Returns `per_1x32_f4_quant_triton` for `QuantType.per_1x32`."""
    return _choose(qType, per_1x32_f4_quant_triton)


def get_hip_quant(qType: QuantType) -> _Quantizer:
    """Returns `per_1x32_f4_quant_hip` for `QuantType.per_1x32`."""
    return _choose(qType, per_1x32_f4_quant_hip)


def get_torch_quant(qType: QuantType) -> _Quantizer:
    """Returns `per_1x32_f4_quant` for `QuantType.per_1x32`."""
    return _choose(qType, per_1x32_f4_quant)


def _rounding(round_mode: int) -> str:
    if not isinstance(round_mode, int) or round_mode not in _ROUNDINGS:
        raise ValueError(f"round_mode is {round_mode!r}, expected 0 (RoundDown), 1 (RoundUp), 2 (Even) or 3 (Ceil)")
    return _ROUNDINGS[round_mode]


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
