"""Stacks of experts outside the kernels: which expert a slot has, and the transposed product of a backward pass."""

from typing import Any

import torch
from torch import Tensor

from aiter_go._ops.formats import e8m0_unshuffle
from aiter_go._ops.gated import in_pairs
from aiter_go._ops.products import W_SCALE_SHUFFLED, times_weights


def local_ids(
    ids: Tensor, count: int, expert_map: Tensor | None, expert_mask: Tensor | None, num_tokens: Tensor | None
) -> Tensor:
    """Each slot's place in a stack of `count` experts, or -1, as int64: see quant.Routing."""
    ids = ids.long()
    if expert_mask is not None:
        expert_map = torch.where(expert_mask != 0, (expert_mask != 0).cumsum(0) - 1, -1)
    if expert_map is not None:
        within = ids.clamp(0, expert_map.shape[0] - 1)
        ids = torch.where(ids == within, expert_map[within].long(), -1)
    filled = (ids >= 0) & (ids < count)
    if num_tokens is not None:
        tokens = torch.arange(ids[..., :1].numel(), device=ids.device).reshape(*ids.shape[:-1], 1)
        filled &= tokens < num_tokens.reshape(())
    return torch.where(filled, ids, -1)


# An operator, because a compiler cannot trace its loop.
@torch.library.custom_op("aiter_go::times_experts", mutates_args=())
def times_experts(
    grad: Tensor,
    x_dtype: torch.dtype,
    q: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None,
    ids: Tensor,
    flags: int,
    pairing: str,
    k: int,
) -> Tensor:
    """`grad[slot] @ W[ids[slot]]` in fp32, or zeros for the id -1. One expert at a time is decoded."""
    count, n = len(q), grad.shape[-1]
    if zeros is None:
        if flags & W_SCALE_SHUFFLED and scale.dtype != torch.float8_e4m3fn:
            scale = e8m0_unshuffle(scale, count * n, (k + 31) // 32)
        scale = scale.reshape(count, n, -1)
    rows, result = grad.reshape(-1, n), grad.new_zeros(ids.numel(), k)
    sizes = (ids.flatten() + 1).bincount(minlength=count + 1).tolist()
    for expert, slots in enumerate(ids.flatten().argsort(stable=True).split(sizes)[1:]):
        if not len(slots):
            continue
        part, own_global = rows[slots], None if global_scale is None else global_scale[expert]
        if own_global is not None and own_global.numel() == 2:
            part, own_global = (in_pairs(part, pairing) * own_global[:, None]).flatten(1), None
        weights = q[expert], scale[expert], None if zeros is None else zeros[expert], own_global
        result[slots] = times_weights(part, x_dtype, *weights, flags & ~W_SCALE_SHUFFLED).to(result.dtype)
    return result.view(*ids.shape, k)


@times_experts.register_fake
def _allocate(grad: Tensor, *args: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], args[-1])
