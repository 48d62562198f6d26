"""A model's packed weights as floats, and their number."""

from typing import Any

import torch
from torch import nn

from aiter_go._formats.base import ROLES
from aiter_go._nn import mixtures
from aiter_go._nn.embedding import QuantizedEmbedding
from aiter_go._nn.linear import QuantizedLinear, is_plain_linear
from aiter_go._nn.scaled_activation import ScaledActivation
from aiter_go._nn.stacked import StackedExperts


def count_weights(model: nn.Module, embeddings: bool = True) -> int:
    kinds = (QuantizedLinear, QuantizedEmbedding) if embeddings else (QuantizedLinear,)
    stacked = sum(each.weight_count for each in model.modules() if isinstance(each, StackedExperts))
    return stacked + sum(
        layer.in_features * layer.out_features for layer in model.modules() if isinstance(layer, kinds)
    )


def unpack(model: nn.Module, dtype: torch.dtype | None, conv1d: type) -> None:
    """Replaces each packed layer by a float one, in `dtype` or its own. `conv1d` is GPT-2's class of layer."""
    mixtures.restore_floats(model, dtype)
    aliases: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLinear):
            aliases.setdefault(module, []).append(name)
        elif isinstance(module, QuantizedEmbedding):
            _unpack_embedding(module, dtype)
    while aliases:  # so that each packed layer is freed once it is replaced
        packed, names = aliases.popitem()
        layer = _float_layer(packed, dtype, conv1d)
        for name in names:
            model.set_submodule(name, layer)
    blocks: list[Any] = list(model.modules())
    for block in blocks:
        _fold_activation_scales(block)
        if hasattr(block, "_base_was_unpacked"):  # an adapter's layer
            block._base_was_unpacked()


def _float_layer(packed: Any, dtype: torch.dtype | None, conv1d: type) -> nn.Module:
    weight, n, k = packed.dequantize(dtype), packed.out_features, packed.in_features
    with torch.device("meta"):
        layer = conv1d(n, k) if packed._was_conv1d else nn.Linear(k, n)
    layer.weight = nn.Parameter(weight.T.contiguous() if packed._was_conv1d else weight)
    layer.bias = packed.bias
    return layer.train(packed.training)


def _unpack_embedding(embedding: Any, dtype: torch.dtype | None) -> None:
    weight = embedding.dequantize(dtype)
    for name in (*embedding._buffers.keys() & ROLES, "_dtype", "_layout"):
        delattr(embedding, name)
    embedding.__class__ = embedding._original
    embedding.weight = nn.Parameter(weight)


def _fold_activation_scales(block: nn.Module) -> None:
    """Into the block's last layer, which reads the activation: a float checkpoint has no place for them."""
    for name, child in list(block.named_children()):
        if isinstance(child, ScaledActivation):
            last: Any = [*filter(is_plain_linear, block.children())][-1]
            last.weight.data /= child.scales if isinstance(last, nn.Linear) else child.scales[:, None]
            setattr(block, name, child.act)
