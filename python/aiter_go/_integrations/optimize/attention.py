"""One token's attention over the static cache, by torch's operators, under a name in transformers' interfaces."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from aiter_go._integrations.optimize import Unsupported

NAME = "aiter_go"
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# torch's other kernel that takes a mask gives each key head of each text one thread block. On an H200, 8 heads of 256
# and 4,096 slots take it 12 and 154 us, two products 10 and 17, and cuDNN, which compiles for 0.6 s first, 8 and 11.
_SHORT_CACHE, _MANY_HEADS = 512, 128
_ROW_ALIGNMENT = 8  # elements, which cuBLAS's fast kernels need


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
    """Keys and values are not repeated for the query heads that share them."""
    if attention_mask is None or attention_mask.shape[1:3] != (1, 1) or options.get("position_bias") is not None:
        raise Unsupported("the model biases its attention by position")
    before, sinks, scale = module.config.attention_before, options.get("s_aux"), options.get("scaling")
    if before != "sdpa" and (options.get("softcap") or (before == "eager" and sinks is None)):
        eager = sys.modules[type(module).__module__].eager_attention_forward  # which may compute anything
        return eager(module, query, key, value, attention_mask, **options)
    batch, heads, _, width = query.shape
    scale, dropout = scale or width**-0.5, options.get("dropout", 0.0)
    rows = query.reshape(batch, key.shape[1], -1, width)
    on_tensor_cores = query.is_cuda and query.dtype is not torch.float32 and not dropout
    if sinks is not None:  # gpt-oss: each head has one more score, of a token that has no value
        scores = torch.add(attention_mask, rows @ key.mT, alpha=scale)
        sinks = sinks.view(1, key.shape[1], -1, 1).expand(batch, -1, -1, -1)
        padding = _unseen(scores.dtype, scores.device).expand(*sinks.shape[:3], _ROW_ALIGNMENT - 1)
        mixed = torch.cat([scores, sinks, padding], -1).softmax(-1)[..., :-_ROW_ALIGNMENT].to(value.dtype) @ value
    elif on_tensor_cores and _suits_cudnn(query, key, value, attention_mask):
        with sdpa_kernel(BACKENDS, set_priority=True):
            mixed = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale, enable_gqa=True)
    elif on_tensor_cores and key.shape[2] > _SHORT_CACHE and batch * key.shape[1] < _MANY_HEADS:
        scores = torch.bmm(rows.flatten(0, 1), key.flatten(0, 1).mT, out_dtype=torch.float32)
        scores = torch.add(attention_mask, scores.unflatten(0, rows.shape[:2]), alpha=scale)
        mixed = scores.softmax(-1).to(value.dtype) @ value
    else:
        mixed = F.scaled_dot_product_attention(rows, key, value, attention_mask, dropout, scale=scale)
    return mixed.reshape(batch, 1, heads, -1), None


@functools.cache
def _unseen(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A score of no weight. Made in each layer, it would be one more kernel of the graph."""
    return torch.full((), -torch.inf, dtype=dtype, device=device)


def _suits_cudnn(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor) -> bool:
    """On the cards where torch prefers it too."""
    call = torch.backends.cuda.SDPAParams(query, key, value, attention_mask, 0.0, False, True)
    return torch.cuda.get_device_capability(query.device)[0] in (9, 10) and torch.backends.cuda.can_use_cudnn_attention(
        call
    )


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, mask)
