"""Turns a model with packed layers into the tensors and the config of a maker's checkpoint."""

import re
import warnings
from collections.abc import Callable, Collection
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
_EXPERTS = re.compile(r"(.*\.experts)\.")
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj")


def _fits(layer: PackedModule) -> bool:
    return layer._scheme.fits(layer.out_features, layer.in_features)


def _check_storable(name: str, layer: PackedModule) -> None:
    if ".base_layer" in name or name.endswith("._shard"):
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


def _floats(on_disk: dict[str, Tensor], in_model: dict[str, Tensor], packed: set[str]) -> list[str]:
    """All names by which a loader may ask for a layer that is not packed."""
    names = []
    for key, tensor in (on_disk | in_model).items():
        layer, _, role = key.rpartition(".")
        if layer in packed or not tensor.is_floating_point() or tensor.dim() < 2:
            continue
        if role == "weight" and tensor.dim() == 2:
            names.append(layer)
        if match := _EXPERTS.match(key):  # vLLM asks for the whole mixture, or for its first expert's layers
            names += [match[1], *(f"{match[1]}.0.{leaf}" for leaf in _EXPERT_LAYERS if tensor.dim() == 3)]
    with_packed = {match[1] for name in packed if (match := _EXPERTS.match(name))}
    return [name for name in dict.fromkeys(names) if name not in with_packed and name not in packed]


def export(
    model: Any,
    layout: str | None,
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    rearranged: Collection[str] = (),
) -> tuple[dict[str, Tensor], Settings]:
    """The state dict and the `quantization_config`. `rename` gives a state dict the names that it gets on disk.

    It also rearranges the weights of the layers in `rearranged`, so those are decoded.
    """
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, PackedModule)}
    if not any(map(_fits, layers.values())):
        raise ValueError("model has no QuantizedLinear of whole blocks, expected some: see quantize_model")
    maker = _choose_maker(model, layout, layers)
    tensors, suffix = model.state_dict(keep_vars=True), "." + maker.suffixes["codes"]
    tensors = {key: tensor.detach() for key, tensor in tensors.items()}  # `keep_vars` spares copies of joined layers
    owners: dict[int, str] = {}  # by the identity of their codes, which `rename` keeps
    for name, layer in layers.items():
        _check_storable(name, layer)
        for role in layer._tensors():
            del tensors[f"{name}.{role}"]
        if _fits(layer) and name not in rearranged:
            for role, tensor in maker.from_packed(layer._packed().to("cpu")).items():
                tensors[f"{name}.{maker.suffixes[role]}"] = tensor.contiguous()
            owners[id(tensors[name + suffix])] = name
        else:
            weight = layer.dequantize().cpu()
            tensors[f"{name}.weight"] = weight.T.contiguous() if layer._was_conv1d else weight
    if ragged := [name for name, layer in layers.items() if not _fits(layer)]:
        warnings.warn(f"saving {some(ragged)} decoded, as floats: checkpoints hold whole blocks only", stacklevel=2)
    if rearranged:
        what = some(sorted(rearranged))
        warnings.warn(f"saving {what} decoded, as floats: transformers rearranges them as it loads", stacklevel=2)

    # Loaders match a config against different names: vLLM against those on disk, transformers against its modules'.
    stored, head, on_disk = {}, model.get_output_embeddings(), rename(tensors)
    for key, tensor in on_disk.items():
        if (name := owners.get(id(tensor), "")) in layers:
            owner = layers[name]
            kind = "Embedding" if isinstance(owner, QuantizedEmbedding) else "Conv1D" if owner._was_conv1d else "Linear"
            for alias in (key.removesuffix(suffix), name):
                stored[Layer(alias, kind, owner.in_features, owner is head)] = owner._scheme
    floats = _floats(on_disk, tensors, {layer.name for layer in stored})
    config = maker.write_config(stored, floats)
    recipe = makers.read(config, maker.name)
    if misread := [
        at.name for at, scheme in stored.items() if recipe.excludes(at) or recipe.scheme(at, scheme.format) != scheme
    ]:
        raise ValueError(f"layout {maker.name!r} cannot tell {some(misread)} from a layer that is left in floats")
    return maker.join(tensors), config
