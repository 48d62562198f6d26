"""Finds the kernels' activation that a model's own code computes. Models override it in too many ways to go by name."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from aiter_go._experts import Activation

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
}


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
    for name, limit in itertools.product(_FUNCTIONS, [None, *numbers("limit")]):
        yield Activation(name, pairing, limit)
    for limit, alpha in itertools.product([*numbers("limit"), 7.0], [*numbers("alpha"), 1.702]):
        yield Activation("clamped_swiglu", pairing, limit, alpha)


def _evaluate(activation: Activation, x: Tensor) -> tuple[Tensor, Tensor | float]:
    """Also what an error in the function of the gate is multiplied by."""
    if activation.function == "relu2":
        return x.relu().square(), 0.0
    gate, up = (x[:, ::2], x[:, 1::2]) if activation.pairing == "alternate" else x.chunk(2, -1)
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    if activation.function == "clamped_swiglu":
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1), up.abs()
    return _FUNCTIONS[activation.function](gate) * up, up.abs()
