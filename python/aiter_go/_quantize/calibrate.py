"""Finds the scales of quantized activations from typical inputs."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from aiter_go._formats.base import largest_magnitude
from aiter_go._formats.nvfp4 import global_scale_for
from aiter_go._messages import some
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._quantize.nearest import finite

Model = TypeVar("Model", bound=nn.Module)


def fix_input_scales(model: Model, run: Callable[[Model], Any]) -> None:
    """Sets the input scale of each NVFP4 W4A4 layer from the largest input that it gets during `run(model)`."""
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
    for layer, name in layers.items():
        if name in largest:
            layer._buffers["input_scale"] = global_scale_for(largest[name]).to(layer.codes.device)
    if unseen := [name for name in layers.values() if name not in largest]:
        warnings.warn(f"calibrate never ran {some(unseen)}, which keep finding a scale in each call", stacklevel=3)
