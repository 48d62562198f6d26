"""Joins the operators to autograd, so that a gradient is passed on, refused or warned about, and never just lost."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from aiter_go._ops.arguments import Signature
from aiter_go._torch_private import below_autograd

# Takes the gradient of the result and the call's arguments, in a namespace that the formulas of one backward pass
# share. Of the arguments that have a formula, a linear operator keeps only the shape and dtype.
Gradient = Callable[[Tensor, SimpleNamespace], Tensor]
Gradients = Mapping[str, Gradient]

_library = torch.library.Library("aiter_go", "FRAGMENT")


def _refuse(grad: Tensor, message: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(message)


# torch.compile traces the backward pass even of a program that never runs it, so the refusal is an operator.
_library.define("refuse_gradient(Tensor grad, str message, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "aiter_go::refuse_gradient", lambda grad, _, shape, dtype: grad.new_empty(shape, dtype=dtype), lib=_library
)


def carries_gradient(arg: Any) -> bool:
    if not isinstance(arg, Tensor):
        return False
    return (arg.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(arg).tangent is not None


@dataclass
class Autograd:
    """How one operator meets autograd: see `registry.operator`."""

    op: Any
    signature: Signature
    gradients: Gradients | None
    linear: bool

    def below(self, args: tuple[Any, ...]) -> Any:
        with below_autograd():
            return self.op(*args)

    def __call__(self, args: tuple[Any, ...]) -> Any:
        carrier = next((index for index, arg in enumerate(args) if carries_gradient(arg)), None)
        if carrier is None:
            return self.below(args)
        if self.gradients is not None:
            return _Differentiable.apply(self, *args)
        names = self.signature.callers_names(args)
        if self.signature.names[-1] == "out":
            raise RuntimeError(
                f"{names[carrier]} requires a gradient, which a product written into {names[-1]} cannot pass on: "
                f"leave {names[-1]} out, or call under torch.no_grad()"
            )
        warnings.warn(
            f"{self.op.name()} passes no gradient to {names[carrier]}. Detach it or call under torch.no_grad(); "
            "to train through 4-bit products, give the float activations to gemm_a16wfp4 or weight_only_gemm.",
            stacklevel=1,
        )
        return self.below(args)


class _Differentiable(torch.autograd.Function):
    """Without a `jvp`, torch refuses forward-mode differentiation."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Autograd, *args: Any) -> Tensor:
        return rule.below(args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule, *args = inputs
        named, gradients = dict(zip(ctx.rule.signature.names, args, strict=True)), ctx.rule.gradients
        tensors = {name: arg for name, arg in named.items() if isinstance(arg, Tensor)}
        ctx.saved = [name for name in tensors if gradients and not (ctx.rule.linear and name in gradients)]
        ctx.save_for_backward(*(tensors[name] for name in ctx.saved))
        ctx.args = named | {name: SimpleNamespace(shape=t.shape, dtype=t.dtype) for name, t in tensors.items()}

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rule = ctx.rule
        args = SimpleNamespace(**ctx.args | dict(zip(ctx.saved, ctx.saved_tensors, strict=True)))

        def gradient(name: str, callers_name: str) -> Tensor:
            if name in rule.gradients:
                return rule.gradients[name](grad, args)
            message = f"{rule.op.name()} has no gradient for {callers_name}: detach it, or set requires_grad=False"
            return torch.ops.aiter_go.refuse_gradient(grad, message, ctx.args[name].shape, ctx.args[name].dtype)

        callers_names = rule.signature.callers_names(list(ctx.args.values()))
        wanted = zip(rule.signature.names, callers_names, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient(name, callers_name) if needed else None for name, callers_name, needed in wanted)
