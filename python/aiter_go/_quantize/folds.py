"""Finds where a layer's input channels can be scaled by changing the norm or the layer before it.

No architecture is known by name. Whatever might be such a pair is tried with powers of two, which change no bit of a
product, and is kept only if the block's results stay the same in every bit.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._nn.linear import float_weight, is_conv1d
from aiter_go._quantize.moments import Group, first_input
from aiter_go._quantize.placement import Call, substituted

_LOOKBACK = 3  # layers: from the one that makes the values, past those for queries and keys
_HEAD_SIZES = (128, 64, 256, 96, 80, 32, 16)
_TRIAL_EXPONENT = 10  # large enough to run into any clamp between the two


@dataclass(frozen=True)
class Fold:
    """Dividing output `channels[k]` of `source` by a number divides input k of the `readers` by it, and no more."""

    readers: Group
    source: nn.Module
    channels: Tensor

    @property
    def is_norm(self) -> bool:
        return self.source.weight.dim() == 1  # type: ignore[operator]

    @property
    def outputs(self) -> int:
        return len(self.source.weight if self.is_norm else float_weight(self.source))  # type: ignore[arg-type]

    def tie(self, values: Tensor) -> Tensor:
        """Gives inputs that come from one channel the mean of their values."""
        channels = self.channels.to(values.device)
        by_channel = values[channels.argsort(stable=True)].view(len(channels.unique()), -1)
        return by_channel.mean(1)[channels - channels.min()]

    def divisors(self, scales: Tensor) -> Tensor:
        """For each output of `source`, from the readers' tied scales."""
        return scales.new_ones(self.outputs).index_put_((self.channels.to(scales.device),), scales)

    def storable(self, scales: Tensor) -> Tensor:
        """The nearest scales that a norm's weight can be divided by without any rounding."""
        if not self.is_norm:
            return scales
        weight: Any = self.source.weight
        weight = weight.detach().to(scales.device)
        exact = weight.float() / (weight.float() / scales).to(weight.dtype).float()
        return exact.where(exact.isfinite() & (exact > 0), 1.0)


def find_folds(
    block: nn.Module, call: Call, layers: Mapping[nn.Module, str], shared: Collection[nn.Module]
) -> dict[Group, Fold]:
    """The exact folds among the block's `layers`. None involves a module that is `shared` with another place."""
    if block in layers:
        return {}
    named = {name: layer for layer, name in layers.items()}
    with _traced(block, layers) as trace:
        expected = _results(block, call)
    # All experts of a mixture are tried at once.
    trials: dict[Any, list[Fold]] = defaultdict(list)
    for kind, fold in _candidates(trace, layers):
        if not any(module in shared for module in (fold.source, *(named[name] for name in fold.readers))):
            trials[tuple(map(role, fold.readers)), kind].append(fold)
    found: dict[Group, Fold] = {}
    for folds in trials.values():
        folds = [fold for fold in folds if fold.readers not in found]
        with substituted(_scaled(folds, named)):
            if folds and all(map(torch.equal, _results(block, call), expected)):
                found |= {fold.readers: fold for fold in folds}
    return found


def role(name: str) -> str:
    """The same for one layer of each expert of a mixture."""
    return re.sub(r"\.\d+\.(?=\w+$)", ".*.", name)


def _results(block: nn.Module, call: Call) -> list[Tensor]:
    """All that leaves the block, also by way of its arguments."""

    def leaves(value: Any) -> list[Tensor]:
        if isinstance(value, Tensor):
            return [value]
        items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (tuple, list)) else ()
        return [leaf for item in items for leaf in leaves(item)]

    call = call.map(torch.clone)
    return leaves((block.forward(*call.args, **call.kwargs), call.args, call.kwargs))


@dataclass
class _Step:
    """Layers that read one tensor, and the norm that made it, if one did."""

    layers: list[nn.Module]
    norm: nn.Module | None


@contextlib.contextmanager
def _traced(block: nn.Module, layers: Collection[nn.Module]) -> Iterator[list[_Step]]:
    steps: list[_Step] = []
    latest: dict[str, Any] = {"input": None, "norm": None}

    def note_norm(norm: nn.Module, args: Any, output: Any) -> None:
        latest["norm"] = norm

    def note_layer(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if (x := first_input(args, kwargs)) is not latest["input"]:
            steps.append(_Step([], latest["norm"]))
            latest.update(input=x, norm=None)
        steps[-1].layers.append(layer)

    with contextlib.ExitStack() as hooks:
        for module in block.modules():
            if module in layers:
                hooks.enter_context(module.register_forward_pre_hook(note_layer, with_kwargs=True))
            elif (weight := module._parameters.get("weight")) is not None and weight.dim() == 1:
                hooks.enter_context(module.register_forward_hook(note_norm))
        yield steps


def _candidates(steps: list[_Step], layers: Mapping[nn.Module, str]) -> Iterator[tuple[Any, Fold]]:
    """The likeliest first, each with what it has in common with its like in other experts."""
    earlier: dict[str, list[nn.Module]] = defaultdict(list)  # by their parent, as experts take turns
    latest: list[nn.Module] = []
    for step in steps:
        readers, k = tuple(layers[layer] for layer in step.layers), float_weight(step.layers[0]).shape[1]
        inputs = torch.arange(k, device="cpu")
        if step.norm is not None and step.norm.weight.shape == (k,):
            yield "norm", Fold(readers, step.norm, inputs)
        siblings = earlier[readers[0].rpartition(".")[0]]
        for source in reversed((siblings or latest)[-_LOOKBACK:]):
            n, kind = len(float_weight(source)), role(layers[source])
            if source in step.layers or not n:
                continue
            if n >= k:  # the last part of a joined layer makes the values, or the ungated half
                yield kind, Fold(readers, source, inputs + n - k)
            # Several heads may read one head of values, which are a layer of their own or follow queries and keys.
            values = n if n < k else (n - k) // 2
            for head in dict.fromkeys((*_HEAD_SIZES, values)) if 0 < values < k and k % values == 0 else ():
                if values % head == 0:
                    channels = inputs // (head * k // values) * head + inputs % head
                    yield (kind, head), Fold(readers, source, channels + n - values)
        siblings += step.layers
        latest += step.layers


def _scaled(folds: list[Fold], layers: Mapping[str, nn.Module]) -> dict[tuple[nn.Module, str], Tensor]:
    """The parameters after the folds, with arbitrary powers of two."""
    changed: dict[tuple[nn.Module, str], Tensor] = {}
    generator = torch.Generator().manual_seed(0)

    def multiply(module: nn.Module, name: str, factors: Tensor, by_output: bool) -> None:
        if (x := changed.get((module, name), module._parameters.get(name))) is not None:
            down = x.dim() == 2 and by_output != is_conv1d(module)
            changed[module, name] = x * (factors[:, None] if down else factors).to(x)

    for fold in folds:
        exponents = torch.randint(_TRIAL_EXPONENT + 1, (fold.outputs,), generator=generator, device="cpu")
        scales = 1 / (1 << exponents)[fold.channels]
        for name in ("weight", "bias"):
            multiply(fold.source, name, 1 / fold.divisors(scales), True)
        for reader in fold.readers:
            multiply(layers[reader], "weight", scales, False)
    return changed
