"""aiter's softmax router."""

import torch
from torch import Tensor

from aiter_go import _routers
from aiter_go._compat import missing_names

__all__ = ["topk_softmax"]
__getattr__ = missing_names(__name__)


def topk_softmax(
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor | None,
    gating_output: Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """Fills the outputs [M, T] with the T largest of a softmax over `gating_output` [M, E], and `slot * M + token`.

    The last `num_shared_experts` logits take no part. With "sigmoid", theirs follow the T weights of each token.
    """
    logits, topk = _routers.logits_of(gating_output), topk_indices.shape[-1]
    m, routed = logits.shape[0], logits.shape[1] - max(num_shared_experts, 0)
    if num_shared_experts > 0 and shared_expert_scoring_func not in ("", "sigmoid"):
        raise ValueError(f'shared_expert_scoring_func is {shared_expert_scoring_func!r}, expected "sigmoid" or ""')
    scores = logits[:, : max(routed, 0)].softmax(1)
    ids, weights = _routers.choose(scores, scores, topk, need_renorm)
    if shared_expert_scoring_func:
        weights = torch.cat([weights, logits[:, routed:].sigmoid()], 1)
    _routers.fill("topk_weights", topk_weights, weights, torch.float32)
    _routers.fill("topk_indices", topk_indices, ids, torch.int32)
    if token_expert_indices is not None:
        places = torch.arange(topk * m, device=ids.device).view(topk, m).T
        _routers.fill("token_expert_indices", token_expert_indices, places, torch.int32)
