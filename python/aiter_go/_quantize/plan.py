"""Chooses the layers of a model to quantize."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from aiter_go._formats import FLOATS, Scheme
from aiter_go._formats.scheme import find_format
from aiter_go._formats.stack import is_stackable
from aiter_go._messages import some
from aiter_go._nn import float_experts
from aiter_go._nn.float_experts import is_float_experts
from aiter_go._nn.linear import QuantizedLinear, float_weight, is_conv1d, is_plain_linear
from aiter_go._nn.stacked import StackedExperts
from aiter_go._quantize import floats


@dataclass
class Plan:
    scheme: Scheme
    layers: dict[str, list[str]]  # each layer to convert, with all the names that it has in the model
    skipped: dict[str, list[str]]  # names, by reason
    # Float experts, with what their layers are called. `layers` has those, which exist once the experts are apart.
    mixtures: dict[str, tuple[str, ...]] = field(default_factory=dict)
    weights: int = 0  # how many numbers `layers` hold
    float_bytes: int = 0  # that they free
    tied_heads: list[str] = field(default_factory=list)  # layers whose weight an embedding shares, and keeps

    def summary(self, model: nn.Module) -> str:
        """Once the plan has been carried out."""
        single = [name for name in self.layers if name.rsplit(".", 2)[0] not in self.mixtures]
        packed = sum(
            tensor.nbytes for name in [*single, *self.mixtures] for tensor in model.get_submodule(name).buffers()
        )
        after = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        before, dense = after - packed + self.float_bytes, 2 * self.weights
        what = _count(len(single), "layer") + f" and {_count(len(self.mixtures), 'layer')} of experts" * bool(
            self.mixtures
        )
        sizes = f": {packed / 1e6:.1f} MB, {packed / dense:.3f} of their {dense / 1e6:.1f} MB in bf16" if dense else ""
        lines = [
            f"Model: {before / 1e6:.1f} MB before, {after / 1e6:.1f} MB after ({after / (before or 1):.3f})",
            f"Converted {what} to {self.scheme}{sizes}",
        ]
        return "\n".join(lines + [f"Skipped {some(names)}: {reason}" for reason, names in self.skipped.items()])


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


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
    # A layer of experts is packed whole or not at all, so a pattern for one expert's layer stands for it.
    matchable = {module: names + _expert_layers(module, names[0]) * bool(patterns) for module, names in aliases.items()}
    for pattern in patterns:
        if not any(_matches(name, pattern) for names in matchable.values() for name in names):
            raise ValueError(f"skip has {pattern!r}, which matches no module of the model")
    reserved = floats.reserved(model, head)
    # A model on the meta device has not tied its weights yet.
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    partners = ties | {source: target for target, source in ties.items()}

    outputs = floats.output_layers(model) if head else []

    def sharers(module: Any, weights: dict[str, Tensor]) -> list[str]:
        tied = [name for weight in weights.values() for owner, name in owners[weight].items() if owner is not module]
        keys = [f"{name}.{leaf}" for name in aliases[module] for leaf in weights]
        return tied or [partners[key].removesuffix(".weight") for key in keys if key in partners]

    def is_tied_head(module: Any) -> bool:
        """An output layer that shares its weight with embeddings alone, and its bias with nothing."""
        if module not in outputs or (module.bias is not None and sharers(module, {"bias": module.bias})):
            return False
        tied = sharers(module, _weights(module))
        return bool(tied) and all(isinstance(model.get_submodule(name), nn.Embedding) for name in tied)

    def obstacle(module: Any, names: list[str]) -> str | None:
        if isinstance(module, (QuantizedLinear, StackedExperts)):
            return "already quantized"
        if matched := [pattern for pattern in patterns if any(_matches(name, pattern) for name in matchable[module])]:
            return f"matched by {matched[0]!r}"
        if is_float_experts(module):
            if reason := _experts_obstacle(module, names, group_size):
                return reason
        elif not is_plain_linear(module):
            return f"a {type(module).__name__}, not a plain linear layer"
        weights = _weights(module)
        if (tied := sharers(module, weights)) and not is_tied_head(module):
            return f"tied to {tied[0]}"
        if module in reserved:
            return reserved[module]
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
            return "hooks would be lost"
        return next((f"weights of dtype {each.dtype}" for each in weights.values() if each.dtype not in FLOATS), None)

    layers: dict[str, list[str]] = {}
    mixtures, skipped, widths, weights = {}, defaultdict(list), list[int](), list[Tensor]()
    for module, names in aliases.items():
        if not (isinstance(module, (nn.Linear, StackedExperts)) or is_conv1d(module) or is_float_experts(module)):
            if "Expert" in type(module).__name__ and any(each.dim() > 1 for each in module.parameters(recurse=False)):
                skipped["experts without transformers' common interface"].append(names[0])
            continue
        if reason := obstacle(module, names):
            skipped[reason].append(names[0])
            continue
        weights += _weights(module).values()
        if is_float_experts(module):
            mixtures[names[0]] = float_experts.usual_projections(module)
            layers |= {name: [name] for name in _expert_layers(module, names[0])}
            widths += float_experts.sizes(module)[1:]
        else:
            layers[names[0]] = names
            widths.append(float_weight(module).shape[1])
    if group_size is None:
        group_size = math.gcd(128, *(width for width in widths if width % 32 == 0))
    heads: dict[str, Any] = {
        aliases[module][0]: module for module in outputs if aliases[module][0] in layers and is_tied_head(module)
    }
    freed = sum(weight.nbytes for weight in weights) - sum(module.weight.nbytes for module in heads.values())
    sizes = sum(weight.numel() for weight in weights), freed, list(heads)
    return Plan(Scheme(format, activations, group_size), layers, skipped, mixtures, *sizes)


def _weights(module: nn.Module) -> dict[str, Tensor]:
    names = float_experts.parameter_names(module) if is_float_experts(module) else ("weight",)
    return {name: getattr(module, name) for name in names}


def _expert_layers(module: nn.Module, name: str) -> list[str]:
    if not is_float_experts(module):
        return []
    experts, leaves = range(float_experts.sizes(module).experts), float_experts.usual_projections(module)
    return [f"{name}.{expert}.{leaf}" for expert in experts for leaf in leaves]


def _experts_obstacle(module: nn.Module, names: list[str], group_size: int | None) -> str | None:
    if other := float_experts.other_state(module):
        return f"experts that also hold {other[0]}"
    if names[0].endswith(".base_layer"):
        return "experts under an adapter: merge it first, or add it afterwards"
    if len(names) > 1 or not names[0]:
        return "experts that are not one parent's own"
    _, hidden, inner = float_experts.sizes(module)
    scheme = Scheme("awq", group_size=32 if group_size is None else group_size)
    if not is_stackable(scheme, hidden, inner):
        return f"experts of sizes {hidden} and {inner}, expected multiples of {math.lcm(32, scheme.block)}"
    return None


def _matches(name: str, pattern: str) -> bool:
    return any(fnmatchcase(f".{name}", f"*.{pattern}{tail}") for tail in ("", ".*"))
