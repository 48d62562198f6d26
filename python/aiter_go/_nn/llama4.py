"""Llama 4's block gives every token to every expert, most of them times zero. Packed experts take a routing instead."""

import functools
from typing import Any

import torch
from torch import Tensor

from aiter_go._nn.float_experts import is_llama4


def adapt(block: Any) -> None:
    """It stays an instance of its class, by which transformers finds the router's logits."""
    block.__class__ = _subclass(getattr(block, "_original", block.__class__))


def restore(block: Any) -> None:
    block.__class__ = block._original


@functools.cache
def _subclass(base: Any) -> type:
    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        experts = self.experts
        while hasattr(experts, "base_layer"):  # peft's
            experts = experts.base_layer
        if is_llama4(experts):  # a state dict has brought floats back
            return base.forward(self, hidden_states)
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        ids = torch.topk(logits, self.top_k, dim=1).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return _new, (base,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": __reduce_ex__, "__module__": __name__, "_original": base}
    return type(base.__name__, (base,), members)


def _new(base: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_subclass(base))
