"""Chooses the layers of a model to quantize."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from aiter_go._formats import FLOATS, Scheme
from aiter_go._formats.scheme import find_format
from aiter_go._messages import some
from aiter_go._nn.experts import is_fused_experts
from aiter_go._nn.linear import QuantizedLinear, float_weight, is_conv1d, is_plain_linear
from aiter_go._quantize import floats


@dataclass
class Plan:
    scheme: Scheme
    layers: dict[str, list[str]]  # each layer to convert, with all the names that it has in the model
    skipped: dict[str, list[str]]  # names, by reason

    def summary(self, model: nn.Module) -> str:
        layers: list[Any] = [model.get_submodule(name) for name in self.layers]
        dense = sum(2 * layer.in_features * layer.out_features for layer in layers)
        packed = sum(tensor.nbytes for layer in layers for tensor in layer.buffers())
        sizes = f": {packed / 1e6:.1f} MB, {packed / dense:.3f} of their {dense / 1e6:.1f} MB in bf16" if dense else ""
        lines = [f"Converted {len(layers)} layer{'s' * (len(layers) != 1)} to {self.scheme}{sizes}"]
        return "\n".join(lines + [f"Skipped {some(names)}: {reason}" for reason, names in self.skipped.items()])


def choose(
    model: Any, format: str, activations: bool, skip: str | Iterable[str], head: bool, group_size: int | None
) -> Plan:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    if isinstance(model, nn.Linear) or is_conv1d(model):
        raise TypeError("model is a single layer, which cannot be replaced in place: use QuantizedLinear.from_linear")
    if group_size is not None and find_format(format).block is not None:
        raise ValueError(f"group_size is {group_size!r}, expected None: only 'awq' has a choice, not {format!r}")
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}, expected glob patterns as strings")

    aliases: dict[Any, list[str]] = defaultdict(list)
    owners: dict[Tensor, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in model.named_modules(remove_duplicate=False):
        aliases[module].append(name)
        for parameter in module.parameters(recurse=False):
            owners[parameter].setdefault(module, name)
    for pattern in patterns:
        if not any(_matches(name, pattern) for names in aliases.values() for name in names):
            raise ValueError(f"skip has {pattern!r}, which matches no module of the model")
    reserved = floats.reserved(model, head)
    # A model on the meta device has not tied its weights yet.
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    partners = ties | {source: target for target, source in ties.items()}

    def obstacle(module: Any, names: list[str]) -> str | None:
        if isinstance(module, QuantizedLinear):
            return "already quantized"
        if matched := [pattern for pattern in patterns if any(_matches(name, pattern) for name in names)]:
            return f"matched by {matched[0]!r}"
        if is_fused_experts(module):
            return "experts in 3-D parameters, which are packed only in checkpoints that come so"
        if not is_plain_linear(module):
            return f"a {type(module).__name__}, not a plain linear layer"
        tied = [name for owner, name in owners[module.weight].items() if owner is not module]
        if tied := tied or [partners[key] for name in names if (key := f"{name}.weight") in partners]:
            return f"tied to {tied[0].removesuffix('.weight')}"
        if module in reserved:
            return reserved[module]
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            return "hooks would be lost"
        return None if module.weight.dtype in FLOATS else f"weights of dtype {module.weight.dtype}"

    layers, skipped = {}, defaultdict(list)
    for module, names in aliases.items():
        if isinstance(module, nn.Linear) or is_conv1d(module) or is_fused_experts(module):
            if reason := obstacle(module, names):
                skipped[reason].append(names[0])
            else:
                layers[names[0]] = names
    if group_size is None:
        widths = [float_weight(model.get_submodule(name)).shape[1] for name in layers]
        group_size = math.gcd(128, *(width for width in widths if width % 32 == 0))
    return Plan(Scheme(format, activations, group_size), layers, skipped)


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(f".{name}", f"*.{pattern}{tail}") for tail in ("", ".*"))
