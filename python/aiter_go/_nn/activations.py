"""Finds the kernels' activation that a model's own code computes. Models override it in too many ways to go by name."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from aiter_go._experts import Activation
from aiter_go._ops.gated import GATE_FUNCTIONS, activate, in_pairs


def recognize(function: Callable[[Tensor], Tensor], width: int, pairing: str, owner: nn.Module) -> Activation | None:
    """The one that agrees with `function`, from [rows, width], on values from 2^-6 to 2^16 of both signs.

    A limit or an alpha is looked for among the numbers that `owner` has as attributes.
    """
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad(), torch.device("cpu"):
        magnitudes = torch.empty(-(-4096 // width), width).uniform_(-6, 16, generator=generator).exp2()
        probe = magnitudes * (2 * torch.randint(2, magnitudes.shape, generator=generator) - 1)
        want = function(probe.clone()).float()
        for candidate in _candidates(pairing, owner):
            got, scale = _evaluate(candidate, probe)
            if got.shape == want.shape and ((got - want).abs() <= 1e-5 * (got.abs() + scale)).all():
                return candidate
    return None


def _candidates(pairing: str, owner: nn.Module) -> Iterator[Activation]:
    def numbers(word: str) -> list[float]:
        values = (value for name, value in vars(owner).items() if word in name)
        return [float(value) for value in values if isinstance(value, (int, float)) and 0 < value < float("inf")]

    yield Activation("relu2")
    for name, limit in itertools.product(GATE_FUNCTIONS, [None, *numbers("limit")]):
        yield Activation(name, pairing, limit)
    for limit, alpha in itertools.product([*numbers("limit"), 7.0], [*numbers("alpha"), 1.702]):
        yield Activation("clamped_swiglu", pairing, limit, alpha)


def _evaluate(activation: Activation, x: Tensor) -> tuple[Tensor, Tensor | float]:
    """Also what an error in the function of the gate is multiplied by."""
    function, pairing, limit, alpha = activation
    result = activate(x, function, pairing, limit, alpha)
    if function == "relu2":
        return result, 0.0
    return result, in_pairs(x, pairing)[..., 1, :].flatten(-2).abs().clamp(max=limit or math.inf)
