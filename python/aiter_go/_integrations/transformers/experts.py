"""Finds a model's float experts in its checkpoint, so that each of their layers can be read alone."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._checkpoints.files import Entry
from aiter_go._integrations.transformers.names import Names
from aiter_go._nn import float_experts, mixtures
from aiter_go._nn.experts import Experts

_LAYER = re.compile(r"(.*)\.(\d+)\.(\w+)")


def take_floats(
    model: nn.Module, names: Names, entries: dict[str, Entry], planned: dict[str, tuple[str, ...]]
) -> dict[str, Entry]:
    """Takes the `planned` experts apart, and moves their weights from `entries` to the result, by layer.

    Experts that transformers must convert in a way that we do not know are left for it to load.
    """
    layers: dict[str | None, dict[tuple[int, str], str]] = defaultdict(dict)
    stacks: dict[str, str] = {}
    for key, entry in entries.items():
        if key.endswith(".weight") and (match := _LAYER.fullmatch(key.removesuffix(".weight"))):
            layers[match[1]][int(match[2]), match[3]] = key
        if (entry.mapped.dim() == 3 or key.endswith("_bias")) and (parameter := names.parameter(key)):
            stacks[parameter] = key
    layers = {names.module(str(prefix)): keys for prefix, keys in layers.items()}

    taken = {}
    for mixture, projections in planned.items():
        floats = model.get_submodule(mixture)
        own = {name: stacks.get(f"{mixture}.{name}") for name, _ in floats.named_parameters()}
        found = _from_layers(floats, projections, layers.get(mixture, {}), entries)
        if found := found or _from_stacks(floats, projections, own, entries, names):
            mixtures.take_apart(model, mixture, projections)
            for name, entry in found.items():
                if name.endswith(".weight"):
                    taken[f"{mixture}.{name.removesuffix('.weight')}"] = entry
                else:
                    entries[f"{mixture}.{name}"] = entry
    return taken


def _from_layers(
    floats: nn.Module, projections: tuple[str, ...], keys: dict[tuple[int, str], str], entries: dict[str, Entry]
) -> dict[str, Entry]:
    experts, leaves = range(float_experts.sizes(floats).experts), {leaf for _, leaf in keys}
    for stored in float_experts.possible_projections(floats):
        if leaves == set(stored) and len(stored) == len(projections) and not getattr(floats, "has_bias", False):
            for expert, leaf in sorted(set(itertools.product(experts, stored)) - keys.keys()):
                other = entries[next(iter(keys.values()))]
                raise ValueError(
                    f"{other.file}: tensor {other.name.rsplit('.', 3)[0]}.{expert}.{leaf}.weight is missing"
                )
            pairs = list(zip(projections, stored, strict=True))
            return {f"{i}.{ours}.weight": entries.pop(keys[i, theirs]) for i in experts for ours, theirs in pairs}
    return {}


def _from_stacks(
    floats: Any, projections: tuple[str, ...], keys: dict[str, Any], entries: dict[str, Entry], names: Names
) -> dict[str, Entry]:
    def layer(turned: bool, parts: int, part: int, stored: Tensor) -> Tensor:
        return float_experts.cut(floats, stored.T if turned else stored, parts)[part]

    found = {}
    for name, key in keys.items():
        shape = getattr(floats, name).shape
        turned = None if key is None else names.is_turned(key, entries[key].mapped.shape == shape)
        if turned is None or (entries[key].mapped.mT if turned else entries[key].mapped).shape != shape:
            return {}
        leaves = projections[-1:] if name.startswith("down") else projections[:-1]
        kind = "bias" if name.endswith("_bias") else "weight"
        for expert in range(shape[0]):
            for part, leaf in enumerate(leaves):
                found[f"{expert}.{leaf}.{kind}"] = entries[key].part(expert, partial(layer, turned, len(leaves), part))
    for key in keys.values():
        del entries[key]
    return found


def lend_stand_ins(model: nn.Module) -> Callable[[], None]:
    """Some models' `_init_weights` reach for the stacks of their experts. The result takes these away again."""
    lent = [
        (vars(module), name)
        for module in model.modules()
        if isinstance(module, Experts)
        for name in float_experts.parameter_names(module.original[0])
    ]
    for attributes, name in lent:
        attributes[name] = torch.empty(0, 0, 0, device="meta")

    def take_back() -> None:
        for attributes, name in lent:
            del attributes[name]
        lent.clear()

    return take_back


def stored_projections(model: nn.Module, names: Names, mixture: str) -> tuple[str, ...] | None:
    """What this architecture's checkpoints call an expert's layers, if transformers knows. vLLM goes by the same."""
    module: Any = model.get_submodule(mixture)
    choices = (each for each in float_experts.PROJECTIONS if len(each) == len(module.projections) == 3)
    return next((each for each in choices if names.is_converted(f"{mixture}.0.{each[0]}")), None)
