"""Chooses the layers of a model to quantize, and quantizes them."""

import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from aiter_go._models.experts import is_fused_experts
from aiter_go._models.linear import QuantizedLinear, float_weight, is_conv1d, is_plain_linear
from aiter_go._models.packed import FLOATS, Scheme, largest_magnitude, nvfp4_global_scale, pack

Model = TypeVar("Model", bound=nn.Module)

# vLLM joins these siblings into one layer with one NVFP4 global scale.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))


def quantize_model(
    model: Model,
    format: str = "mxfp4",
    *,
    activations: bool = False,
    skip: str | Iterable[str] = (),
    head: bool = False,
    group_size: int | None = None,
    calibrate: Callable[[Model], Any] | None = None,
    verbose: bool = True,
) -> Model:
    """Replaces each `nn.Linear` and GPT-2 `Conv1D` of `model` by a `QuantizedLinear`, in place, and returns `model`.

    `format` is "mxfp4", "nvfp4" or "awq" (its layout, rounded to nearest); `activations` makes the first two W4A4.
    `skip` holds glob patterns for a layer's or a parent's name, from any dot on. A transformers model's output layer
    is converted only with `head`, and tied weights never. AWQ's `group_size` is by default the largest of 128, 64 and
    32 that divides every layer's input. For NVFP4 W4A4, `calibrate(model)` runs typical inputs, which fix the input
    scales; without it each call finds its own, and the model cannot be saved. `verbose` prints progress and a summary.
    """
    if calibrate is not None and not (callable(calibrate) and format == "nvfp4" and activations):
        raise ValueError("calibrate was given, expected a function, and only with format='nvfp4' and activations=True")
    plan = choose(model, format, activations, skip, head, group_size)
    if "transformers.modeling_utils" in sys.modules:
        from aiter_go._models import hooks

        hooks.attach(model)
    apply(model, plan, verbose)
    if calibrate is not None:
        fix_input_scales(model, calibrate)
    if verbose:
        print(plan.summary(model), file=sys.stderr)
    return model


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


def apply(model: nn.Module, plan: Plan, verbose: bool) -> None:
    """Holds on to no float layer, so that each is freed as soon as it is replaced."""

    def weight(name: str) -> Tensor:
        return float_weight(model.get_submodule(name))

    if any(weight(name).is_meta for name in plan.layers):
        raise ValueError("model has weights on the meta device, expected real ones: load them, without offloading")
    largest = measure(plan.layers, weight)  # also refuses NaN, before anything has changed
    for name in progress(list(plan.layers), "Quantizing", verbose and bool(plan.layers)):
        layer = QuantizedLinear._in_place_of(model.get_submodule(name), plan.scheme)
        layer._store(pack(weight(name), plan.scheme, largest[name]))
        for alias in plan.layers[name]:
            model.set_submodule(alias, layer)


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def choose(
    model: Any, format: str, activations: bool, skip: str | Iterable[str], head: bool, group_size: int | None
) -> Plan:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    if isinstance(model, nn.Linear) or is_conv1d(model):
        raise TypeError("model is a single layer, which cannot be replaced in place: use QuantizedLinear.from_linear")
    if group_size is not None and format != "awq":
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
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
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
        if module is output and not head:
            return "the output layer"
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


def _shared(largest: dict[str, float]) -> dict[str, float]:
    """Gives layers that are served as one the largest of their magnitudes."""

    def joined(name: str) -> list[str]:
        leaf = name.rpartition(".")[2]
        return [name.removesuffix(leaf) + other for leaves in _JOINED if leaf in leaves for other in leaves]

    return {name: max(largest.get(other, 0.0) for other in [name, *joined(name)]) for name in largest}


def _finite(what: str, largest: float) -> float:
    if not math.isfinite(largest):
        raise ValueError(f"{what} holds {largest}, expected finite numbers")
    return largest


def measure(names: Iterable[str], weight: Callable[[str], Tensor]) -> dict[str, float]:
    """The magnitude that each layer's NVFP4 global scale must cover."""
    return _shared({name: _finite(f"{name}.weight", largest_magnitude(weight(name))) for name in names})


def fix_input_scales(model: Model, run: Callable[[Model], Any]) -> None:
    """Sets the input scale of each NVFP4 W4A4 layer from the largest input that it gets during `run(model)`."""
    layers = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear) and layer.format == "nvfp4" and layer.activations
    }
    largest: dict[str, float] = {}

    def record(layer: Any, args: Any, kwargs: Any) -> None:
        name, x = layers[layer], args[0] if args else kwargs["input"]
        largest[name] = max(largest.get(name, 0.0), _finite(f"the input of {name}", largest_magnitude(x)))

    handles = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            run(model)
    finally:
        for handle in handles:
            handle.remove()
    for layer, name in layers.items():
        if name in largest:
            layer._buffers["input_scale"] = nvfp4_global_scale(largest[name]).to(layer.codes.device)
    if unseen := [name for name in layers.values() if name not in largest]:
        warnings.warn(f"calibrate never ran {some(unseen)}, which keep finding a scale in each call", stacklevel=3)


def progress(names: Sequence[str], title: str, shown: bool) -> Iterator[str]:
    """A bar on a terminal, where tqdm is installed."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        return iter(names)
    return iter(tqdm(names, title, unit="layer", leave=False, disable=None if shown else True))
