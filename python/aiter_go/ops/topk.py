"""aiter's routers that choose groups of experts first."""

import torch
from torch import Tensor

from aiter_go import _routers
from aiter_go._compat import missing_names

__all__ = ["biased_grouped_topk", "grouped_topk"]
__getattr__ = missing_names(__name__)


def grouped_topk(
    gating_output: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Fills the outputs [M, T] from the `topk_group` runs of experts that have the highest softmax, or sigmoid."""
    logits, topk = _routers.logits_of(gating_output), topk_ids.shape[-1]
    scores = logits.softmax(1) if is_softmax else logits.sigmoid()
    merits = _routers.in_best_groups(scores, num_expert_group, topk_group, topk, counted=1)
    ids, weights = _routers.choose(merits, scores, topk, need_renorm)
    _routers.fill("topk_weights", topk_weights, weights * routed_scaling_factor, torch.float32)
    _routers.fill("topk_ids", topk_ids, ids, torch.int32)


def biased_grouped_topk(
    gating_output: Tensor,
    correction_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """DeepSeek's router. It chooses by sigmoid plus bias, a group counting its best two; the weights omit the bias."""
    scores, topk = _routers.logits_of(gating_output).sigmoid(), topk_ids.shape[-1]
    if correction_bias.numel() != scores.shape[1]:
        raise ValueError(f"correction_bias has shape {list(correction_bias.shape)}, expected [{scores.shape[1]}]")
    merits = _routers.in_best_groups(scores + correction_bias.flatten(), num_expert_group, topk_group, topk, counted=2)
    ids, weights = _routers.choose(merits, scores, topk, need_renorm)
    _routers.fill("topk_weights", topk_weights, weights * routed_scaling_factor, torch.float32)
    _routers.fill("topk_ids", topk_ids, ids, torch.int32)
