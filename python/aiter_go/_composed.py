"""Steps of the aiter functions that are composed of other operators, ours or torch's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aiter_go import _ops, dtypes

SLOT_SHIFT = 24  # a sorted id is slot * 2^24 + token


def deliver(result: Tensor, dtype: torch.dtype | None, name: str, out: Tensor | None) -> Tensor:
    """Rounds the result to `dtype`, or into `out` if that is given."""
    if out is None:
        return result.to(dtype or torch.get_default_dtype())
    if _ops.as_tensor(name, out).shape != result.shape:
        raise ValueError(f"{name} has shape {list(out.shape)}, expected {list(result.shape)}")
    if not out.is_floating_point():
        raise TypeError(f"{name} has dtype {out.dtype}, expected floats")
    return out.copy_(result)


def linear(names: str, x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """torch's product, which is taken in fp32 unless the result is to have the dtype of all its operands."""
    x_name, w_name = names.split()
    x, w = _ops.as_tensor(x_name, x), _ops.as_tensor(w_name, w)
    if x.dim() != 2 or w.dim() != 2 or x.shape[1] != w.shape[1]:
        raise ValueError(
            f"{x_name} and {w_name} have shapes {list(x.shape)} and {list(w.shape)}, expected [M, K] and [N, K]"
        )
    if x.dtype == w.dtype == dtype and (bias is None or bias.dtype == dtype):
        return F.linear(x, w, bias)
    return F.linear(x.float(), w.float(), None if bias is None else bias.float())


def one_or_each(name: str, value: Tensor | float, like: Tensor) -> Tensor | float:
    """A number as it is, or an fp32 tensor that holds one number or one for each element of `like`."""
    if isinstance(value, (int, float)):
        return value
    value = _ops.as_tensor(name, value)
    if value.numel() not in (1, like.numel()):
        raise ValueError(f"{name} has shape {list(value.shape)}, expected one element or {list(like.shape)}")
    return value.reshape(() if value.numel() == 1 else like.shape).float()


def scale_bytes(name: str, scale: Tensor) -> Tensor:
    scale = _ops.as_tensor(name, scale)
    if scale.dtype not in (dtypes.u8, dtypes.fp8_e8m0):
        raise TypeError(f"{name} has dtype {scale.dtype}, expected uint8 or float8_e8m0fnu")
    return scale.view(dtypes.u8)


def sort_scales(scale: Tensor, sorted_ids: Tensor, num_valid_ids: Tensor, tokens: int, topk: int) -> Tensor:
    """Gathers scale bytes [tokens * topk or more, C] in the order of `moe_sorting`'s ids, and shuffles them.

    With a `topk` of 1 the slots of a token share its row. Entries of padding get zeros.
    """
    ids, valid = _ops.as_tensor("sorted_ids", sorted_ids), _ops.as_tensor("num_valid_ids", num_valid_ids)
    if ids.dtype not in (dtypes.i32, dtypes.i64):
        raise TypeError(f"sorted_ids has dtype {ids.dtype}, expected int32 or int64")
    if ids.dim() != 1 or valid.numel() == 0:
        shapes = f"{list(ids.shape)} and {list(valid.shape)}"
        raise ValueError(f"sorted_ids and num_valid_ids have shapes {shapes}, expected one axis and a first element")
    if scale.dim() != 2 or tokens < 0 or topk < 1 or len(scale) < tokens * topk:
        raise ValueError(
            f"the scales have shape {list(scale.shape)}, expected token_num * topk = {tokens} * {topk} rows"
        )
    token = (ids & (1 << SLOT_SHIFT) - 1).long()
    slot = ids >> SLOT_SHIFT if topk > 1 else torch.zeros_like(ids)
    used = (
        (torch.arange(len(ids), device=ids.device) < valid.flatten()[0])
        & (token < tokens)
        & (slot >= 0)
        & (slot < topk)
    )
    rows = F.pad(scale, (0, 0, 0, 1))[torch.where(used, token * topk + slot, len(scale))]
    return _ops.e8m0_shuffle("scale", rows)[: (len(ids) + 31) // 32 * 32].view(dtypes.fp8_e8m0)
