"""Finds the place in a transformers model of each quantized layer of a checkpoint."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._checkpoints.fp8 import FP8Layer
from aiter_go._checkpoints.makers.gptq import GPTQ
from aiter_go._checkpoints.tensors import Contents, PackedLayer
from aiter_go._integrations.transformers.names import Names
from aiter_go._messages import some
from aiter_go._nn import float_experts, mixtures
from aiter_go._nn.embedding import is_plain_embedding
from aiter_go._nn.linear import float_weight, is_conv1d, is_plain_linear
from aiter_go._nn.scaled_activation import ScaledActivation
from aiter_go._nn.ties import forget

_ACTIVATION_SCALES = re.compile(r"(.*)\.(act|gelu_impl)\.scales")


@dataclass(frozen=True)
class Decoded:
    """Stands for a float weight, as safetensors' slices do, until transformers asks for its values."""

    layer: FP8Layer | PackedLayer
    dtype: torch.dtype
    transposed: bool = False

    def __getitem__(self, index: Any) -> Tensor:
        weight = self.layer.decode(self.dtype)
        return (weight.T.contiguous() if self.transposed else weight)[index]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layer.shape[:: -1 if self.transposed else 1])

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return True


class Placing:
    """Takes each quantized layer out of `contents`, and readies `model`, on the meta device, to hold it.

    `packed` gets the layers that stay in 4 bits, by the name of the module that is to hold them; `decoded` the
    weights that transformers is to load as floats; `unused` a tensor of each layer that the model does not have.
    """

    def __init__(self, model: Any, names: Names, contents: Contents, dtype: torch.dtype) -> None:
        self.model, self.names, self.contents, self.dtype = model, names, contents, dtype
        self.packed: dict[str, PackedLayer] = {}
        self.decoded: dict[str, Decoded] = {}
        self.unused: list[str] = []
        self.mixtures: set[str] = set()
        for name in contents.packed:
            self._place_packed(name)
        for name in contents.fp8:
            if self._is_used(name):
                self.decoded[f"{name}.weight"] = Decoded(contents.take_fp8(name), dtype, self._is_conv1d(name))
        contents.finish()
        self._even_out_experts()
        self._untie()
        self._scale_activations()

    def _place_packed(self, name: str) -> None:
        target = self._expert(name) or self.names.holder(name)
        module = _submodule(self.model, target)
        if target is not None and is_plain_linear(module):
            n, k = float_weight(module).shape
            self.packed[target] = self.contents.take(name, (n, k), "Conv1D" if is_conv1d(module) else "Linear")
            bias = self.contents.entries.get(f"{name}.bias")
            if bias is not None and module.bias is None and self.contents.is_zero(bias):  # AutoGPTQ writes one anyway
                del self.contents.entries[f"{name}.bias"]
        elif target is not None and is_plain_embedding(module):
            self._place_embedding(name, target, module)
        elif self._is_used(name):
            self.decoded[f"{name}.weight"] = Decoded(self.contents.take(name, activations=False), self.dtype)

    def _place_embedding(self, name: str, target: str, module: Any) -> None:
        """GPTQModel packs the table's transpose, whose groups run over tokens: no head could share that."""
        rows, width = module.weight.shape
        scales = self.contents.entries.get(f"{name}.{self.contents.recipe.maker.suffixes['scales']}")
        if isinstance(self.contents.recipe.maker, GPTQ) and scales and scales.mapped.shape[-1:] == (width,):
            layer = self.contents.take(name, (width, rows), "Embedding", activations=False)
            self.decoded[f"{name}.weight"] = Decoded(layer, self.dtype, transposed=True)
        else:
            self.packed[target] = self.contents.take(name, (rows, width), "Embedding", activations=False)

    def _expert(self, name: str) -> str | None:
        """The model's name for one layer of one expert. The first of a mixture has it taken apart."""
        match = re.fullmatch(r"(.*)\.(\d+)\.(\w+)", name)
        mixture = match and self.names.module(match[1])
        if not match or not mixture:
            return None
        floats = self.model.get_submodule(mixture)
        if float_experts.is_float_experts(floats) and not float_experts.other_state(floats):
            choices = float_experts.possible_projections(floats)
            found = (each for each in choices if f"{match[1]}.{match[2]}.{each[0]}" in self.contents.packed)
            mixtures.take_apart(self.model, mixture, next(found, float_experts.usual_projections(floats)))
            self.mixtures.add(mixture)
        if mixture not in self.mixtures:
            return None
        known = match[3] in self.model.get_submodule(mixture).projections
        return f"{mixture}.{match[2]}.{match[3] if known else self.names.leaf(name)}"

    def key(self, name: str) -> str:
        """What to call a tensor for transformers, which would stack those of experts that we have taken apart."""
        match = re.fullmatch(r"(.*)\.(\d+\.\w+\.\w+)", name) if self.mixtures else None
        return f"{mixture}.{match[2]}" if match and (mixture := self.names.module(match[1])) in self.mixtures else name

    def _is_used(self, name: str) -> bool:
        """Drops the layer if not."""
        if self.names.is_used(f"{name}.weight"):
            return True
        self.unused.append((self.contents.packed.get(name) or self.contents.fp8[name]).name)
        self.contents.drop(name)
        return False

    def _is_conv1d(self, name: str) -> bool:
        return is_conv1d(_submodule(self.model, self.names.module(name)))

    def _even_out_experts(self) -> None:
        """One expert with float activations, as for want of an input scale, gives them to all: so they run fused."""
        owners = {name: mixture for name in self.packed if (mixture := name.rsplit(".", 2)[0]) in self.mixtures}
        weights_only = {mixture for name, mixture in owners.items() if not self.packed[name].scheme.activations}
        self.packed |= {name: self.packed[name].weights_only() for name in owners if owners[name] in weights_only}

    def _untie(self) -> None:
        """A packed weight is shared with nothing. A layer tied to it that has no weight of its own gets a copy."""
        ties = {
            target: source
            for target, source in self.model.all_tied_weights_keys.items()
            if {target.removesuffix(".weight"), source.removesuffix(".weight")} & self.packed.keys()
        }
        if not ties:
            return
        floats = {
            self.names.module(key[:-7]) for key in (*self.contents.entries, *self.decoded) if key[-7:] == ".weight"
        }
        for pair in ties.items():
            names = [key.removesuffix(".weight") for key in pair]
            source, other = names if names[0] in self.packed else names[::-1]
            if other not in self.packed and other not in floats:
                self.packed[other] = self.packed[source]
                if is_plain_embedding(self.model.get_submodule(other)):
                    self.packed[other] = self.packed[other].weights_only()
        forget(self.model, ties)

    def _scale_activations(self) -> None:
        for name, entry in self.contents.entries.items():
            if (match := _ACTIVATION_SCALES.fullmatch(name)) and (parent := self.names.module(match[1])):
                block = self.model.get_submodule(parent)
                act, first = getattr(block, match[2], None), next(filter(is_plain_linear, block.children()), None)
                if not isinstance(act, nn.Module) or first is None:
                    raise ValueError(f"{entry} means AWQ's activation scales, but {parent} has no such activation")
                setattr(block, match[2], ScaledActivation(act, len(float_weight(first)), self.dtype))

    def summary(self) -> str | None:
        """What it costs that some layers are decoded."""
        lines = []
        for kind, what in ((FP8Layer, "FP8 layer"), (PackedLayer, "4-bit layer")):
            layers = {key[:-7]: each.layer for key, each in self.decoded.items() if isinstance(each.layer, kind)}
            if layers:
                stored = sum(entry.mapped.nbytes for layer in layers.values() for entry in layer.entries.values())
                floats = sum(layer.shape[0] * layer.shape[1] for layer in layers.values()) * self.dtype.itemsize
                dtype, cost = str(self.dtype).removeprefix("torch."), f"{floats / 1e6:.1f} MB for {stored / 1e6:.1f} MB"
                why = "" if kind is FP8Layer else ", which the model cannot use packed"
                count = f"{len(layers)} {what}{'s' * (len(layers) != 1)}"
                lines.append(f"Decoded {count} to {dtype}, {cost} in the files{why}: {some(layers)}")
        return "\n".join(lines) or None


def _submodule(model: nn.Module, name: str | None) -> Any:
    try:
        return None if name is None else model.get_submodule(name)
    except AttributeError:
        return None
