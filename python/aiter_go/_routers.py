"""What aiter's routers share. They are made of torch's operators, in fp32, and never wait for the device."""

import math

import torch
from torch import Tensor


def logits_of(gating_output: Tensor) -> Tensor:
    if not isinstance(gating_output, Tensor) or not gating_output.is_floating_point() or gating_output.dim() == 0:
        raise TypeError("gating_output is no tensor of floats [M, E]")
    return gating_output.float().reshape(-1, gating_output.shape[-1])


def in_best_groups(scores: Tensor, num_expert_group: int, topk_group: int, topk: int, counted: int) -> Tensor:
    """`scores` with -inf outside the best runs of experts, each of which is judged by its `counted` best scores."""
    experts = scores.shape[1]
    if (
        not 0 < topk_group <= num_expert_group
        or experts % num_expert_group
        or topk > experts // num_expert_group * topk_group
    ):
        raise ValueError(
            f"num_expert_group is {num_expert_group} and topk_group {topk_group}, expected a divisor of the "
            f"{experts} experts, and enough of those groups to hold {topk} experts"
        )
    groups = scores.unflatten(1, (num_expert_group, -1))
    merits = groups.topk(min(counted, groups.shape[2])).values.sum(2)
    kept = torch.zeros_like(merits, dtype=torch.bool).scatter(1, merits.topk(topk_group).indices, True)
    return groups.masked_fill(~kept[:, :, None], -math.inf).flatten(1)


def fill(name: str, out: Tensor, values: Tensor, dtype: torch.dtype) -> None:
    """Writes the first rows and columns of an output, which callers often make larger."""
    rows, cols = values.shape
    if not isinstance(out, Tensor) or out.dtype != dtype:
        raise TypeError(f"{name} is no tensor of {dtype}")
    if out.dim() != 2 or out.shape[0] < rows or out.shape[1] < cols or out.device != values.device:
        raise ValueError(
            f"{name} has shape {list(out.shape)} on {out.device}, expected [{rows}, {cols}] on {values.device}"
        )
    out[:rows, :cols] = values


def choose(merits: Tensor, scores: Tensor, topk: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The ids of the experts of the highest merit, and their scores."""
    if topk > merits.shape[1]:
        raise ValueError(f"the outputs have {topk} columns, expected at most one for each of {merits.shape[1]} experts")
    ids = merits.topk(topk).indices
    weights = scores.gather(1, ids)
    return ids, weights / weights.sum(1, keepdim=True) if renormalize else weights
