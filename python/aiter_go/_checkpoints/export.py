"""Turns a model with packed layers into the tensors and the config of a maker's checkpoint."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.makers import Layer, Settings
from aiter_go._formats.base import INPUT_STEPS
from aiter_go._messages import some
from aiter_go._nn.embedding import QuantizedEmbedding
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.scaled_activation import ScaledActivation

PackedModule = QuantizedLinear | QuantizedEmbedding


def _fits(layer: PackedModule) -> bool:
    return layer._scheme.fits(layer.out_features, layer.in_features)


def _check_storable(name: str, layer: PackedModule) -> None:
    if name.endswith((".base_layer", "._shard")):
        raise ValueError(f"{name} is inside an adapter or split over processes: save the model as it was before that")
    if layer._scheme.needs_input_scale and layer.input_scale is None:
        raise ValueError(f"{name} has no input scale, which NVFP4 W4A4 checkpoints store: quantize with calibrate=")


def _choose_maker(model: Any, layout: str | None, layers: dict[str, PackedModule]) -> makers.Maker:
    kinds = {"embeddings": QuantizedEmbedding, "activation_scales": ScaledActivation}
    extras = {extra for extra, kind in kinds.items() if any(isinstance(module, kind) for module in model.modules())}
    stored = [layer for layer in layers.values() if _fits(layer)]
    extras |= {role for layer in stored for role in INPUT_STEPS if role in layer._tensors()}
    maker = makers.choose(
        layout, model.config.model_type, {name: each._scheme for name, each in layers.items()}, extras
    )
    return maker.fitted(layer._packed() for layer in stored if layer._tensors().keys() & {"zeros", *INPUT_STEPS})


def export(
    model: Any, layout: str | None, rename: Callable[[dict[str, Tensor]], dict[str, Tensor]]
) -> tuple[dict[str, Tensor], Settings]:
    """The state dict and the `quantization_config`. `rename` gives a state dict the names that it gets on disk."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, PackedModule)}
    if not any(map(_fits, layers.values())):
        raise ValueError("model has no QuantizedLinear of whole blocks, expected some: see quantize_model")
    maker = _choose_maker(model, layout, layers)
    tensors, suffix = model.state_dict(), "." + maker.suffixes["codes"]
    owners: dict[int, PackedModule] = {}  # by the identity of their codes, which `rename` keeps
    for name, layer in layers.items():
        _check_storable(name, layer)
        for role in layer._tensors():
            del tensors[f"{name}.{role}"]
        if _fits(layer):
            for role, tensor in maker.from_packed(layer._packed().to("cpu")).items():
                tensors[f"{name}.{maker.suffixes[role]}"] = tensor.contiguous()
            owners[id(tensors[name + suffix])] = layer
        else:
            weight = layer.dequantize().cpu()
            tensors[f"{name}.weight"] = weight.T.contiguous() if layer._was_conv1d else weight
    if ragged := [name for name, layer in layers.items() if not _fits(layer)]:
        warnings.warn(f"saving {some(ragged)} decoded, as floats: checkpoints hold whole blocks only", stacklevel=2)

    stored, floats = {}, []
    for name, tensor in rename(tensors).items():
        if (owner := owners.get(id(tensor))) is not None:
            kind = "Embedding" if isinstance(owner, QuantizedEmbedding) else "Conv1D" if owner._was_conv1d else "Linear"
            stored[Layer(name.removesuffix(suffix), kind, owner.in_features)] = owner._scheme
        elif name.endswith(".weight") and tensor.dim() == 2:
            floats.append(name.removesuffix(".weight"))
    config = maker.write_config(stored, floats)
    recipe = makers.read(config, maker.name)
    if misread := [
        at.name for at, scheme in stored.items() if recipe.excludes(at) or recipe.scheme(at, scheme.format) != scheme
    ]:
        raise ValueError(f"layout {maker.name!r} cannot tell {some(misread)} from a layer that is left in floats")
    return maker.join(tensors), config
