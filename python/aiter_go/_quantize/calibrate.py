"""Finds the scales of quantized activations from typical inputs."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from aiter_go._formats.base import largest_magnitude
from aiter_go._formats.nvfp4 import global_scale_for
from aiter_go._messages import some
from aiter_go._nn import mixtures
from aiter_go._nn.experts import Experts
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.stacked import StackedExperts
from aiter_go._quantize.nearest import finite

Model = TypeVar("Model", bound=nn.Module)


def fix_input_scales(model: Model, run: Callable[[Model], Any]) -> None:
    """Sets the input scale of each NVFP4 W4A4 layer from the largest input that it gets during `run(model)`."""
    try:
        for name in mixtures.names_of(model, StackedExperts):
            mixtures.unstack(model, name)
        _fix_layers(model, run)
    finally:
        mixtures.stack_all(model)


def _share_among_experts(model: nn.Module, largest: dict[str, float]) -> None:
    """One expert sees few tokens or none, so each gets the largest input of any."""
    for name, mixture in model.named_modules():
        for leaf in mixture.projections if isinstance(mixture, Experts) else ():
            layers = [f"{name}.{expert}.{leaf}" for expert in range(mixture.sizes.experts)]
            if seen := [largest[layer] for layer in layers if layer in largest]:
                largest.update(dict.fromkeys(layers, max(seen)))


def _fix_layers(model: Model, run: Callable[[Model], Any]) -> None:
    layers = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear) and layer._scheme.needs_input_scale
    }
    largest: dict[str, float] = {}

    def record(layer: Any, args: Any, kwargs: Any) -> None:
        name, x = layers[layer], args[0] if args else kwargs["input"]
        largest[name] = max(largest.get(name, 0.0), finite(f"the input of {name}", largest_magnitude(x)))

    handles = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            run(model)
    finally:
        for handle in handles:
            handle.remove()
    _share_among_experts(model, largest)
    for layer, name in layers.items():
        if name in largest:
            layer._buffers["input_scale"] = global_scale_for(largest[name]).to(layer.codes.device)
    if unseen := [name for name in layers.values() if name not in largest]:
        warnings.warn(f"calibrate never ran {some(unseen)}, which keep finding a scale in each call", stacklevel=4)
