"""A Llama of random weights with a static cache. As in transformers, a block has seven linear layers.

transformers' own blocks each know their index, so each would be compiled anew; here one compilation serves all.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Size(NamedTuple):
    blocks: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompt: int  # tokens of a prefill
    context: int  # tokens in the cache while decoding

    @property
    def head(self) -> int:
        return self.hidden // self.heads


LLAMA_8B = Size(32, 4096, 14336, 32, 8, 128256, prompt=2048, context=256)
TOY = Size(3, 256, 512, 4, 2, 128, prompt=24, context=16)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Block(nn.Module):
    def __init__(self, size: Size, **where: Any) -> None:
        super().__init__()
        hidden, self.head = size.hidden, size.head
        self.q_proj, self.o_proj = (nn.Linear(hidden, hidden, False, **where) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(hidden, size.kv_heads * self.head, False, **where) for _ in range(2))
        self.gate_proj, self.up_proj = (nn.Linear(hidden, size.inner, False, **where) for _ in range(2))
        self.down_proj = nn.Linear(size.inner, hidden, False, **where)
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(hidden, 1e-5, **where) for _ in range(2))

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x is [tokens, hidden]: one token, or a whole prompt. The cache is [kv_heads, length, head]."""
        tokens, normed = len(x), self.attention_norm(x)
        q, k, v = (
            f(normed).view(tokens, -1, self.head).transpose(0, 1) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        keys.index_copy_(1, positions, k)
        values.index_copy_(1, positions, v)
        if tokens == 1:  # the query heads that share a key head are the rows of one product
            scores = (q.reshape(len(keys), -1, self.head) @ keys.mT).float() * self.head**-0.5
            unseen = torch.arange(keys.shape[1], device=x.device) > positions
            mixed = scores.masked_fill(unseen, -torch.inf).softmax(-1).to(x.dtype) @ values
        else:
            mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
            mixed = mixed[0].transpose(0, 1)
        x = x + self.o_proj(mixed.reshape(tokens, -1))
        normed = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nn.Module):
    def __init__(self, size: Size, **where: Any) -> None:
        super().__init__()
        self.size = size
        self.embed_tokens = nn.Embedding(size.vocabulary, size.hidden, **where)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(size, **where) for _ in range(size.blocks))
        self.norm = nn.RMSNorm(size.hidden, 1e-5, **where)
        self.lm_head = nn.Linear(size.hidden, size.vocabulary, False, **where)


class Step:
    """A pass over the last `tokens` tokens of a static cache of `length`, which picks the next token."""

    def __init__(self, model: Llama, tokens: int, length: int) -> None:
        size, like = model.size, model.norm.weight
        self.model = model
        self.tokens = torch.randint(size.vocabulary, (tokens,), device=like.device)
        self.positions = torch.arange(length - tokens, length, device=like.device)
        frequencies = 500000.0 ** -(torch.arange(0, size.head, 2, device=like.device) / size.head)
        angles = torch.arange(length, device=like.device)[:, None] * frequencies.repeat(2)
        self.cos, self.sin = angles.cos().to(like.dtype), angles.sin().to(like.dtype)
        shape = size.kv_heads, length, size.head
        self.caches = [(like.new_empty(shape).normal_(), like.new_empty(shape).normal_()) for _ in model.blocks]

    def __call__(self, run_block: Any, blocks: int | None = None) -> tuple[Tensor, Tensor]:
        """The next token, and what the first block added to its input."""
        states = [self.model.embed_tokens(self.tokens)]
        place = self.positions, self.cos[self.positions], self.sin[self.positions]
        for block, cache in list(zip(self.model.blocks, self.caches, strict=True))[:blocks]:
            states[2:] = [run_block(block, states[-1], *cache, *place)]
        return self.model.lm_head(self.model.norm(states[-1][-1:])).argmax(-1), states[1][-1] - states[0][-1]
