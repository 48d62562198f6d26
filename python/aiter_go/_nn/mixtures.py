"""Changes the form of a model's experts: float stacks, `Experts` with layers of their own, or `StackedExperts`."""

import contextlib
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

import torch
from torch import nn

from aiter_go._nn import float_experts, llama4
from aiter_go._nn.embedding import QuantizedEmbedding
from aiter_go._nn.experts import Experts, Mixture
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.stacked import StackedExperts, can_stack


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(module, (QuantizedLinear, QuantizedEmbedding, StackedExperts)) for module in model.modules())


def names_of(model: nn.Module, kind: type | UnionType) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


def take_apart(model: nn.Module, name: str, projections: tuple[str, ...]) -> None:
    """Shows float experts as nn.Linear layers, in the same memory."""
    floats = model.get_submodule(name)
    layers = float_experts.as_layers(floats, projections)
    apart = Experts(float_experts.without_weights(floats), float_experts.sizes(floats), layers)
    model.set_submodule(name, apart.train(floats.training))
    if float_experts.is_llama4(floats):
        llama4.adapt(_parent(model, name))


def put_back(model: nn.Module, name: str, floats: nn.Module) -> None:
    """Undoes `take_apart`."""
    model.set_submodule(name, floats)
    if float_experts.is_llama4(floats):
        llama4.restore(_parent(model, name))


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])


def stack(model: nn.Module, name: str) -> None:
    """Leaves experts that the grouped kernels cannot run as they are."""
    if isinstance(apart := model.get_submodule(name), Experts) and can_stack(apart):
        model.set_submodule(name, StackedExperts(apart))


def stack_all(model: nn.Module) -> None:
    for name in names_of(model, Experts):
        stack(model, name)


def unstack(model: nn.Module, name: str, projections: tuple[str, ...] | None = None) -> None:
    stacked: Any = model.get_submodule(name)
    model.set_submodule(name, stacked.apart(True, projections))


@contextlib.contextmanager
def apart(model: nn.Module, projections: Callable[[str], tuple[str, ...] | None] = lambda name: None) -> Iterator[None]:
    """For reading: shows stacked experts as layers, which `projections` may rename. It takes no memory."""
    stacks: dict[str, Any] = {name: model.get_submodule(name) for name in names_of(model, StackedExperts)}
    try:
        for name, stacked in stacks.items():
            model.set_submodule(name, stacked.apart(False, projections(name)))
        yield
    finally:
        for name, stacked in stacks.items():
            model.set_submodule(name, stacked)


def restore_floats(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Gives the model transformers' own experts again, with the weights decoded to `dtype` or their own.

    Experts with an adapter on their layers stay, since those have no place for it.
    """
    for name in names_of(model, Mixture):
        mixture: Any = model.get_submodule(name)
        apart = mixture.apart(False) if isinstance(mixture, StackedExperts) else mixture
        if all(isinstance(layer, nn.Linear) for expert in apart for layer in expert.children()):
            put_back(model, name, apart.as_floats(dtype))
