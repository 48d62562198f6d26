"""Quantizes the layers of one block from the moments of their inputs."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from aiter_go._formats import Packed, Scheme
from aiter_go._formats.base import largest_magnitude
from aiter_go._formats.nvfp4 import global_scale_for
from aiter_go._nn.linear import float_weight
from aiter_go._quantize import nearest
from aiter_go._quantize.folds import Fold, role
from aiter_go._quantize.moments import Group, Moments
from aiter_go._quantize.placement import Members
from aiter_go._quantize.rounding import Factors, Rounder

# The constants were chosen by the KL divergence of SmolLM2 and GPT-2: see docs/quantizing.md.
_FLOOR = 0.01  # added to each input's second moment, in parts of their mean
_DAMPING = 0.03  # added to the Hessian's diagonal, in parts of itself
_RETRIES = (10, 100)  # times the damping
_SCALE_LIMIT = 32  # of a channel scale, and of its reciprocal
_SAMPLED_OUTPUTS = 128  # by which the powers are compared
_HEADROOM = 1.75  # above the largest weight, for NVFP4's larger block scales


@dataclass
class Results:
    """All that is to change in the model, which stays as it is until every layer is done."""

    layers: dict[str, Packed] = field(default_factory=dict)
    folded: Members = field(default_factory=dict)  # new values of norms' weights, and of biases
    folds: int = 0
    fallbacks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # names, by what happened


class Solver:
    def __init__(
        self, layers: dict[str, nn.Module], scheme: Scheme, method: str, device: torch.device | None, results: Results
    ) -> None:
        self.layers, self.scheme, self.method, self.results = layers, scheme, method, results
        self.originals = {name: float_weight(layer).to(device) for name, layer in layers.items()}
        self.input_scales: dict[str, Tensor] = {}  # the weights are multiplied by these, and the inputs divided
        self.output_divisors: dict[nn.Module, Tensor] = {}

    def solve(self, moments: dict[Group, Moments], folds: dict[Group, Fold]) -> None:
        for group, seen in moments.items():
            nearest.finite(f"the input of {group[0]}", largest_magnitude(seen.squares))
        moments = {group: seen for group, seen in moments.items() if seen.squares.any()}
        for group in reversed(moments):  # a later layer's fold changes the rows of an earlier one
            if group in folds:
                self._fold(folds[group], _importance(moments[group]))
        self.largest = nearest.measure(self.layers, self._weight)
        largest_inputs: dict[str, float] = {}
        for group in list(moments):
            seen = moments.pop(group)
            largest_inputs |= dict.fromkeys(group, largest_magnitude(seen.largest / self.input_scales.get(group[0], 1)))
            self._quantize(group, seen)
        for name in [name for name in self.layers if name not in largest_inputs]:
            self.results.fallbacks["saw no inputs, and had their scales chosen by the weights alone"].append(name)
            self._quantize((name,), None)
        if self.scheme.needs_input_scale:
            self._fix_input_scales(largest_inputs)

    def _weight(self, name: str) -> Tensor:
        """[N, K] in fp32, with the channel scales."""
        weight = self.originals[name].float()
        if name in self.input_scales:
            weight = weight * self.input_scales[name]
        if (divisors := self.output_divisors.get(self.layers[name])) is not None:
            weight = weight / divisors[:, None]
        return weight

    def _rounder(self, like: Tensor, largest: list[float], outputs: list[int]) -> Rounder:
        spec, half = self.scheme.spec, like.dtype if like.dtype != torch.float32 else torch.float16
        global_scales = None
        if "global_scale" in self.scheme.shapes(0, 0):
            each = [global_scale_for(_HEADROOM * most).expand(n) for most, n in zip(largest, outputs, strict=True)]
            global_scales = torch.cat(each).to(like.device)
        return Rounder(self.scheme, half if spec.block is None else torch.float32, global_scales)

    def _fold(self, fold: Fold, importance: Tensor) -> None:
        """Evens out the channels' shares of the error, to the degree that suits a sample of the outputs best."""
        weights = torch.cat([self._weight(name) for name in fold.readers])
        sample = weights[:: max(len(weights) // _SAMPLED_OUTPUTS, 1)].T.contiguous()
        squares = weights.square()
        sizes = (squares / squares.mean(1, keepdim=True)).nan_to_num_(0).mean(0) + 1e-3
        logarithms = (fold.tie(importance) / fold.tie(sizes)).log() / 2

        def loss(scales: Tensor) -> float:
            scaled = sample * scales[:, None]
            rounder = self._rounder(self.originals[fold.readers[0]], [largest_magnitude(scaled)], [scaled.shape[1]])
            return rounder.search(scaled, importance / scales.square()).losses.sum().item()

        choices = [(power * (logarithms - logarithms.mean())).exp() for power in self.scheme.spec.scale_powers]
        scales = min((choice.clamp(1 / _SCALE_LIMIT, _SCALE_LIMIT) for choice in choices), key=loss)
        if (scales == 1).all():
            return
        scales = fold.storable(scales)
        self.input_scales |= dict.fromkeys(fold.readers, scales)
        self.output_divisors[fold.source] = divisors = fold.divisors(scales)
        for name in ("weight", "bias") if fold.is_norm else ("bias",):
            if (old := fold.source._parameters.get(name)) is not None:
                self.results.folded[fold.source, name] = (old.detach().to(divisors) / divisors).to(old)
        self.results.folds += 1

    def _quantize(self, group: Group, seen: Moments | None) -> None:
        like, outputs = self.originals[group[0]], [len(self.originals[name]) for name in group]
        rounder = self._rounder(like, [self.largest[name] for name in group], outputs)
        factors = self._factors(group, seen) if seen is not None and self.method == "gptq" else None
        weights = torch.cat([self._weight(name).T for name in group], 1).contiguous()
        if factors is not None:
            rounded = rounder.gptq(weights, factors)
        elif seen is not None:
            scales = self.input_scales.get(group[0], 1)
            rounded = rounder.search_with_means(weights, _importance(seen) / scales**2, _means(seen) / scales)
        else:
            rounded = rounder.search(weights, weights.new_ones(len(weights)))
        for name, *parts in zip(group, *(part.split(outputs, 1) for part in rounded[:3]), strict=True):
            tensors = self.scheme.spec.encode(*parts)
            if rounder.global_scales is not None:
                tensors["global_scale"] = global_scale_for(_HEADROOM * self.largest[name])
            self.results.layers[name] = Packed(self.scheme, tensors).to(float_weight(self.layers[name]).device)

    def _factors(self, group: Group, seen: Moments) -> Factors | None:
        hessian = seen.hessian().div_(seen.squares.mean())
        importance, squares = _importance(seen), hessian.diagonal().clone()
        if (scales := self.input_scales.get(group[0])) is not None:
            hessian.div_(scales).div_(scales[:, None])
            importance, squares = importance / scales.square(), squares / scales.square()
        damping = max(_DAMPING, len(hessian) / seen.count / 2)  # few inputs say little about their correlations
        for times in (1, *_RETRIES):
            hessian.diagonal().copy_(importance + times * damping * squares)
            if (factors := Factors.of(hessian, self.scheme.block)) is not None:
                if times > 1:
                    self.results.fallbacks[f"needed {times} times the damping for their Hessian to factor"] += group
                return factors
        self.results.fallbacks["had a Hessian that would not factor, and got the method 'search'"] += group
        return None

    def _fix_input_scales(self, largest: dict[str, float]) -> None:
        """One expert sees few tokens or none, so each gets the largest input of any."""
        by_role: dict[str, float] = {}
        for name, most in largest.items():
            by_role[role(name)] = max(most, by_role.get(role(name), 0))
        for name in self.layers:
            tensors = self.results.layers[name].tensors
            if most := by_role.get(role(name), 0):
                tensors["input_scale"] = global_scale_for(most).to(tensors["codes"].device)
            else:
                self.results.fallbacks["have no input scale, and find one in each call"].append(name)


def _importance(seen: Moments) -> Tensor:
    return seen.squares / seen.squares.mean() + (_FLOOR + 1 / seen.count)


def _means(seen: Moments) -> Tensor:
    """In the unit whose square is that of `_importance`."""
    return seen.sums / seen.squares.mean().sqrt() / seen.count**0.5
