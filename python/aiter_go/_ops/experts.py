"""The products of experts, and their gradients. An operator's body allocates its result: see `registry.operator`."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from aiter_go._ops.autograd import Gradients
from aiter_go._ops.gated import activation_gradient, columns
from aiter_go._ops.registry import operator
from aiter_go._ops.stacks import local_ids, times_experts


@dataclass
class _Backward:
    """The gradients of one grouped product, each computed when it is first asked for. The ids are local."""

    grad: Tensor
    x: Tensor
    stack: tuple[Any, ...]  # q, scale, zeros, global_scale and bias
    ids: Tensor
    weights: Tensor | None
    flags: int
    gate: tuple[Any, ...]  # activation, pairing, limit and alpha

    def product(self, weights: Tensor | None, bias: Tensor | None) -> Tensor:
        routing, gate = (self.ids, weights, None, None, None), ("none", self.gate[1], None, 0.0)
        return grouped_gemm("", self.x, *self.stack[:4], bias, *routing, self.flags, *gate, "exact")

    @cached_property
    def before_activation(self) -> Tensor:
        grad = self.grad.float()
        if self.gate[0] != "none":
            grad = activation_gradient(grad, self.product(self.weights, self.stack[4]), *self.gate)
        return torch.where(self.ids[..., None] < 0, 0, grad)

    def of_x(self) -> Tensor:
        grad = self.before_activation
        if self.weights is not None:
            grad = grad * torch.where(self.ids < 0, 0, self.weights)[..., None]
        grad = times_experts(grad, self.x.dtype, *self.stack[:4], self.ids, self.flags, self.gate[1], self.x.shape[-1])
        return grad if grad.dim() == self.x.dim() else grad.sum(-2)

    def of_weights(self) -> Tensor:
        return (self.before_activation * self.product(None, None)).sum(-1)

    def of_bias(self) -> Tensor:
        grad = self.before_activation.flatten(0, -2)
        return grad.new_zeros(self.stack[4].shape).index_add(0, self.ids.flatten().clamp(min=0), grad)


def _stack(args: SimpleNamespace, name: str) -> tuple[Any, ...]:
    return tuple(getattr(args, f"{name}_{field}") for field in ("q", "scale", "zeros", "global_scale", "bias"))


def _ids(args: SimpleNamespace, q: Tensor) -> Tensor:
    return local_ids(args.topk_ids, q.shape[0], args.expert_map, args.expert_mask, args.num_tokens)


def _grouped(grad: Tensor, args: SimpleNamespace) -> _Backward:
    if not hasattr(args, "backward"):
        gate = args.activation, args.pairing, args.limit, args.alpha
        args.backward = _Backward(
            grad, args.x, _stack(args, "w"), _ids(args, args.w_q), args.topk_weights, args.flags, gate
        )
    return args.backward


def _layer(grad: Tensor, args: SimpleNamespace) -> tuple[_Backward, _Backward]:
    """The first and the second product of `fused_experts`. What lay between them is computed again."""
    if not hasattr(args, "backward"):
        ids, up, gate = (
            _ids(args, args.up_q),
            _stack(args, "up"),
            (args.activation, args.pairing, args.limit, args.alpha),
        )
        weights = args.topk_weights if args.weigh_input else None
        hidden = grouped_gemm("", args.x, *up, ids, weights, None, None, None, args.flags, *gate, "exact")
        grad = grad[..., None, :].expand(*ids.shape, -1)
        if not args.weigh_input:
            grad = grad * args.topk_weights[..., None].float()
        second = _Backward(grad, hidden, _stack(args, "down"), ids, None, args.flags, ("none", "halves"))
        args.backward = _Backward(second.of_x(), args.x, up, ids, weights, args.flags, gate), second
    return args.backward


def _routing_gradient(grad: Tensor, args: SimpleNamespace) -> Tensor:
    first, second = _layer(grad, args)
    if args.weigh_input:
        return first.of_weights()
    return torch.where(first.ids < 0, 0, (grad[..., None, :].float() * second.product(None, args.down_bias)).sum(-1))


_GROUPED_GRADIENTS: Gradients = {
    "x": lambda grad, args: _grouped(grad, args).of_x(),
    "topk_weights": lambda grad, args: _grouped(grad, args).of_weights(),
    "w_bias": lambda grad, args: _grouped(grad, args).of_bias(),
}
_LAYER_GRADIENTS: Gradients = {
    "x": lambda grad, args: _layer(grad, args)[0].of_x(),
    "topk_weights": _routing_gradient,
    "up_bias": lambda grad, args: _layer(grad, args)[0].of_bias(),
    "down_bias": lambda grad, args: _layer(grad, args)[1].of_bias(),
}


@operator(_GROUPED_GRADIENTS, linear=False)
def grouped_gemm(
    names: str,
    x: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    w_zeros: Tensor | None,
    w_global_scale: Tensor | None,
    w_bias: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    num_tokens: Tensor | None,
    flags: int,
    activation: str,
    pairing: str,
    limit: float | None,
    alpha: float,
    precision: str,
) -> Tensor:
    return x.new_empty(*topk_ids.shape, columns(w_q, w_zeros, activation))


@operator(_LAYER_GRADIENTS, linear=False)
def fused_experts(
    names: str,
    x: Tensor,
    up_q: Tensor,
    up_scale: Tensor,
    up_zeros: Tensor | None,
    up_global_scale: Tensor | None,
    up_bias: Tensor | None,
    down_q: Tensor,
    down_scale: Tensor,
    down_zeros: Tensor | None,
    down_global_scale: Tensor | None,
    down_bias: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    num_tokens: Tensor | None,
    flags: int,
    activation: str,
    pairing: str,
    limit: float | None,
    alpha: float,
    weigh_input: bool,
    precision: str,
) -> Tensor:
    return x.new_empty(*x.shape)
