"""Keys and values at fixed addresses, which a decoding step writes in place."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_ALIGNMENT = 16  # of a mask's rows, or torch's attention pads a copy of it in each layer


def is_plain(given: Any) -> bool:
    """Whether it is a dynamic cache of keys and values, and nothing else."""
    kinds = DynamicLayer, DynamicSlidingWindowLayer
    return type(given) is DynamicCache and not given.offloading and all(type(each) in kinds for each in given.layers)


def rewind(given: Any, count: int) -> bool:
    """Leaves a cache with at most its first `count` tokens, and says whether that could be done."""
    if not count or not is_plain(given):
        return False
    if (extra := given.get_seq_length() - count) > 0:
        if any(layer.is_sliding for layer in given.layers):
            return False
        given.crop(-extra)
    return True


def slots(layer: Any, length: int) -> int:
    """How many slots a layer of transformers' dynamic cache needs for texts of up to `length` tokens."""
    return min(length, -(-layer.sliding_window // _ALIGNMENT) * _ALIGNMENT) if layer.is_sliding else length


def shapes(dynamic: Any, length: int) -> list[tuple[int, ...]]:
    """Of each layer's keys, then its values."""
    tensors = [(layer, each) for layer in dynamic.layers for each in (layer.keys, layer.values)]
    return [(*each.shape[:2], slots(layer, length), each.shape[3]) for layer, each in tensors]


class Ring(CacheLayerMixin):
    """Token p lies in slot p modulo the slots. Only the layers with a sliding window ever come round."""

    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, window: int | None, position: Tensor, kernels: Any) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.window, self.is_sliding, self.position, self.kernels = window, window is not None, position, kernels

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The tensors are there from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.kernels and key_states.shape[1:3] == value_states.shape[1:3] == (self.keys.shape[1], 1):
            self.kernels.write(key_states, value_states, self.keys, self.values, self.position)
        else:
            slot = self.position.view(1) % self.keys.shape[2]
            self.keys.index_copy_(2, slot, key_states)
            self.values.index_copy_(2, slot, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        """The slots, and the first token that a dynamic cache would still have: some models' masks rely on that."""
        return self.keys.shape[2], 0 if self.window is None else (self.position - (self.window - 1)).clamp(min=0)

    def get_seq_length(self) -> Any:
        return self.position  # an int would be frozen into the graph

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class StaticCache(Cache):
    """Views of `memory`, which the caches of all batch sizes and lengths share, as only one is in use at a time."""

    def __init__(self, memory: list[Tensor], dynamic: Any, length: int, kernels: Any) -> None:
        self.memory = memory
        self.position = torch.zeros((), dtype=torch.long, device=memory[0].device)  # of the token being read
        views = [
            flat[: math.prod(shape)].view(shape) for flat, shape in zip(memory, shapes(dynamic, length), strict=True)
        ]
        self.rings = [
            Ring(keys, values, layer.sliding_window if layer.is_sliding else None, self.position, kernels)
            for keys, values, layer in zip(views[::2], views[1::2], dynamic.layers, strict=True)
        ]
        self.views = views
        super().__init__(layers=[*self.rings])

    def take(self, dynamic: Any, count: int) -> None:
        """Copies the first `count` tokens from a dynamic cache, whose sliding layers have only the last of them."""
        self.position.fill_(count)
        torch._foreach_zero_([view.view(-1) for view in self.views])  # a mask does not hide an earlier text's NaN
        sources = [each for layer in dynamic.layers for each in (layer.keys, layer.values)]
        for view, source in zip(self.views, sources, strict=True):
            done = 0
            for run in _runs(view, count, source.shape[2]):
                run.copy_(source if run.shape == source.shape else source[:, :, done : done + run.shape[2]])
                done += run.shape[2]

    def give(self, dynamic: Any, count: int) -> None:
        """Makes a dynamic cache hold the first `count` tokens, as if it had been used all along."""
        for ring, layer in zip(self.rings, dynamic.layers, strict=True):
            kept = min(count, layer.sliding_window - 1) if layer.is_sliding else count
            layer.keys, layer.values = (torch.cat(_runs(each, count, kept), 2) for each in (ring.keys, ring.values))
            if layer.is_sliding:
                layer.cumulative_length = count


def _runs(ring: Tensor, count: int, kept: int) -> list[Tensor]:
    """The slots of the last `kept` of `count` tokens, in order."""
    size = ring.shape[2]
    start = (count - kept) % size
    if start + kept <= size:
        return [ring.narrow(2, start, kept)]
    return [ring[:, :, start:], ring[:, :, : start + kept - size]]
