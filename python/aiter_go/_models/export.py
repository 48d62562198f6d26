"""Turns a model with packed layers into the tensors and the config of a maker's checkpoint."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from aiter_go._models import layouts, recipes, settings
from aiter_go._models.convert import some
from aiter_go._models.experts import FUSED
from aiter_go._models.linear import QuantizedLinear
from aiter_go._models.recipes import Layer, Settings

FORMATS_HELD = {
    "compressed-tensors": ("mxfp4", "nvfp4"),
    "quark": ("mxfp4",),
    "modelopt": ("nvfp4",),
    "awq": ("awq",),
    "gpt-oss": ("mxfp4",),
}


def check_layout(layout: str, format: str) -> None:
    if format not in FORMATS_HELD.get(layout, ()):
        choices = " or ".join(repr(name) for name, formats in FORMATS_HELD.items() if format in formats)
        raise ValueError(f"layout is {layout!r}, expected {choices} for layers in {format}")


def _choose_layout(model: Any, layers: dict[str, QuantizedLinear], layout: str | None) -> str:
    only_experts = model.config.model_type == "gpt_oss" and all(
        name.endswith(FUSED) and layer.format == "mxfp4" and not layer.activations for name, layer in layers.items()
    )
    formats = sorted({layer.format for layer in layers.values()})
    if layout is None:
        if "awq" in formats and len(formats) > 1:
            raise ValueError(f"model has layers in {' and '.join(formats)}, which no checkpoint holds together")
        return "gpt-oss" if only_experts else "awq" if "awq" in formats else "compressed-tensors"
    for format in formats:
        check_layout(layout, format)
    if layout == "gpt-oss" and not only_experts:
        raise ValueError("layout is 'gpt-oss', which holds only a gpt-oss model's weight-only MXFP4 experts")
    return layout


def _fits(layer: QuantizedLinear) -> bool:
    """Checkpoints have whole blocks and words only."""
    return layer.in_features % layer._scheme.block == 0 and (layer.format != "awq" or layer.out_features % 8 == 0)


def _check_storable(name: str, layer: QuantizedLinear) -> None:
    if name.endswith((".base_layer", "._shard")):
        raise ValueError(f"{name} is inside an adapter or split over processes: save the model as it was before that")
    if layer.format == "nvfp4" and layer.activations and layer.input_scale is None:
        raise ValueError(f"{name} has no input scale, which NVFP4 W4A4 checkpoints store: quantize with calibrate=")


def export(
    model: Any, layout: str | None, rename: Callable[[dict[str, Tensor]], dict[str, Tensor]]
) -> tuple[dict[str, Tensor], Settings]:
    """The state dict and the `quantization_config`. `rename` gives a state dict the names that it gets on disk."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, QuantizedLinear)}
    if not any(map(_fits, layers.values())):
        raise ValueError("model has no QuantizedLinear of whole blocks, expected some: see quantize_model")
    layout = _choose_layout(model, layers, layout)
    tensors, suffix = model.state_dict(), "." + layouts.SUFFIXES[layout]["codes"]
    owners: dict[int, QuantizedLinear] = {}  # by the identity of their codes, which `rename` keeps
    for name, layer in layers.items():
        _check_storable(name, layer)
        for role in layer._tensors():
            del tensors[f"{name}.{role}"]
        if _fits(layer):
            tensors |= layouts.write(layer._packed(), name, layout)
            owners[id(tensors[name + suffix])] = layer
        else:
            weight = layer.dequantize().cpu()
            tensors[f"{name}.weight"] = weight.T.contiguous() if layer._was_conv1d else weight
    if ragged := [name for name, layer in layers.items() if not _fits(layer)]:
        warnings.warn(f"saving {some(ragged)} decoded, as floats: checkpoints hold whole blocks only", stacklevel=2)

    stored, floats = {}, []
    for name, tensor in rename(tensors).items():
        if (owner := owners.get(id(tensor))) is not None:
            kind = "Conv1D" if owner._was_conv1d else "Linear"
            stored[Layer(name.removesuffix(suffix), kind, owner.in_features)] = owner._scheme
        elif name.endswith(".weight") and tensor.dim() == 2:
            floats.append(name.removesuffix(".weight"))
    config = settings.write(layout, stored, floats)
    recipe = recipes.read(config, layout)
    if misread := [layer.name for layer, scheme in stored.items() if recipe.scheme(layer) != scheme]:
        raise ValueError(f"layout {layout!r} cannot tell {some(misread)} from a layer that is left in floats")
    return layouts.stack_experts(tensors) if layout == "gpt-oss" else tensors, config
