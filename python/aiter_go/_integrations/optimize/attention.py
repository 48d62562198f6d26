"""One token's attention over the static cache, by torch's operators, under a name in transformers' interfaces."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from aiter_go._integrations.optimize import Unsupported

NAME = "aiter_go"


def mask(
    batch_size: int,
    kv_length: int,
    q_offset: Tensor,
    kv_offset: Tensor | int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor,
    dtype: torch.dtype,
    use_vmap: bool = False,
    **_: Any,
) -> Tensor:
    """The model's own rule as a bias [batch, 1, 1, slot]. A slot holds the latest token of its residue."""
    if use_vmap:
        raise Unsupported("the model has an attention mask of its own")
    indices = torch.arange(max(kv_length, batch_size), device=q_offset.device)
    rows, slots, query = indices[:batch_size].view(-1, 1, 1, 1), indices[:kv_length], q_offset.view(1, 1, 1, 1)
    held = query - (query - slots) % kv_length
    tokens = held.clamp(min=0)
    seen = mask_function(rows, rows[:1], query, tokens) & attention_mask[rows, tokens] & (held >= kv_offset)
    return torch.full(seen.shape, -torch.inf, dtype=dtype, device=seen.device).masked_fill_(seen, 0)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """The query heads that share a key head are the rows of one problem, so keys and values are not repeated."""
    if attention_mask is None or attention_mask.shape[1:3] != (1, 1) or options.get("position_bias") is not None:
        raise Unsupported("the model biases its attention by position")
    before, sinks, scale = module.config.attention_before, options.get("s_aux"), options.get("scaling")
    if before != "sdpa" and (options.get("softcap") or (before == "eager" and sinks is None)):
        eager = sys.modules[type(module).__module__].eager_attention_forward  # which may compute anything
        return eager(module, query, key, value, attention_mask, **options)
    batch, heads, _, width = query.shape
    rows = query.reshape(batch, key.shape[1], -1, width)
    if sinks is None:
        mixed = F.scaled_dot_product_attention(rows, key, value, attention_mask, options.get("dropout", 0), scale=scale)
    else:  # gpt-oss: each head has one more score, of a token that has no value
        scores = torch.add(attention_mask, rows @ key.mT, alpha=scale or width**-0.5)
        sinks = sinks.view(1, key.shape[1], -1, 1).expand(batch, -1, -1, -1)
        mixed = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].to(value.dtype) @ value
    return mixed.reshape(batch, 1, heads, -1), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, mask)
