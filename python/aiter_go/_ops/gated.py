"""The dense product with an activation, and what gradients need to know of activations."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from aiter_go._ops.products import bias_gradient, times_weights
from aiter_go._ops.registry import operator

_SWIGLU_LIMIT = 7.0
GATE_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def columns(q: Tensor, zeros: Tensor | None, activation: str) -> int:
    """The width of a product's result."""
    n = q.shape[-2] if zeros is None else 8 * q.shape[-1]
    return n if activation in ("none", "relu2") else n // 2


def in_pairs(joined: Tensor, pairing: str) -> Tensor:
    """Views [..., N] as [..., runs, 2, the length of a run], with the gate's values before the up values."""
    run = {"halves": joined.shape[-1] // 2, "runs16": 16, "alternate": 1}[pairing]
    return joined.unflatten(-1, (-1, 2, run))


def activate(joined: Tensor, activation: str, pairing: str, limit: float | None, alpha: float) -> Tensor:
    """What the kernels compute, by torch's operators."""
    if activation in ("none", "relu2"):
        return joined if activation == "none" else joined.relu().square()
    gate, up = (half.flatten(-2) for half in in_pairs(joined, pairing).unbind(-2))
    if limit is None and activation == "clamped_swiglu":
        limit = _SWIGLU_LIMIT
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "clamped_swiglu":
        return gate * torch.sigmoid(alpha * gate) * (up + 1)
    return GATE_FUNCTIONS[activation](gate) * up


def activation_gradient(
    grad: Tensor, joined: Tensor, activation: str, pairing: str, limit: float | None, alpha: float
) -> Tensor:
    """Takes a gradient back through the activation of `joined`, in fp32."""
    pull_back = torch.func.vjp(lambda values: activate(values, activation, pairing, limit, alpha), joined.float())[1]
    return pull_back(grad.float())[0]


def _before_activation(grad: Tensor, args: SimpleNamespace) -> Tensor:
    if args.activation == "none":
        return grad
    if not hasattr(args, "before_activation"):
        weights = args.q, args.scale, args.zeros, args.global_scale, args.bias
        no_gate = "none", args.pairing, None, 0.0
        joined = gated_gemm(args.names, args.x, *weights, args.flags, args.factor, *no_gate, args.precision)
        args.before_activation = activation_gradient(
            grad, joined, args.activation, args.pairing, args.limit, args.alpha
        )
    return args.before_activation


def _x_gradient(grad: Tensor, args: SimpleNamespace) -> Tensor:
    grad = _before_activation(grad, args) * args.factor
    return times_weights(grad, args.x.dtype, args.q, args.scale, args.zeros, args.global_scale, args.flags)


@operator(
    {"x": _x_gradient, "bias": lambda grad, args: bias_gradient(_before_activation(grad, args), args)}, linear=False
)
def gated_gemm(
    names: str,
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    flags: int,
    factor: float,
    activation: str,
    pairing: str,
    limit: float | None,
    alpha: float,
    precision: str,
) -> Tensor:
    return x.new_empty(*x.shape[:-1], columns(q, zeros, activation))
