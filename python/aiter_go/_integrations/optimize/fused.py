"""Stand-ins for a model's norms, rotary embedding, gated MLP and routers.

Relatives of Llama differ in these by small details, under the same names. So each is recognised by what it computes on
a few rows of random numbers, and one that matches no formula of ours stays as it is.
"""

import copy
import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aiter_go._integrations.optimize.residual import Residual
from aiter_go._ops.gated import GATE_FUNCTIONS

_ROTATION = "apply_rotary_pos_emb"


def shallow_copy(module: nn.Module) -> Any:
    """Shares tensors and children with `module`, but its attributes and children can be replaced."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=copy.copy(module._modules))
    return twin


def _random(*shape: int, seed: int = 0) -> Tensor:
    """Leaves torch's own generator alone, which sampling draws from."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _gives(function: Callable[[], Any], want: Any, tolerance: float = 1e-5) -> bool:
    try:
        torch.testing.assert_close(function(), want, rtol=tolerance, atol=tolerance)
    except Exception:  # it also fails if it wants other arguments
        return False
    return True


def _takes(function: Callable[..., Any], count: int) -> bool:
    return len(inspect.signature(function).parameters) == count


def norm_formula(norm: Any, dtype: torch.dtype) -> tuple[float, float] | None:
    """The `eps` and `offset` with which `kernels.rms_norm` does what `norm` does to inputs of `dtype`."""
    eps, weight = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), norm._parameters.get("weight")
    if not isinstance(eps, float) or weight is None or weight.dim() != 1 or not _takes(norm.forward, 1):
        return None
    if len(norm.state_dict()) != 1 or norm._modules:
        return None
    probe, factors = shallow_copy(norm), _random(len(weight), seed=1)
    x = (_random(1, 2, len(weight)) + 1) * torch.tensor([[3.0], [eps**0.5]], device="cpu")
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    for offset in (0.0, 1.0):
        probe._parameters = norm._parameters | {"weight": factors}
        if _gives(partial(probe.forward, x), normed * (factors + offset)):
            probe._parameters["weight"] = factors.to(weight.dtype)
            return (eps, offset) if probe.forward(x.to(dtype)).dtype == dtype else None
    return None


class Norm(nn.Module):
    def __init__(self, original: Any, formula: tuple[float, float], dtype: torch.dtype, kernels: Any) -> None:
        super().__init__()
        eps, offset = formula
        self.weight, self.width, self.dtype = original.weight, len(original.weight), dtype
        self.ordinary, self.fused = original.forward, partial(kernels.rms_norm, eps=eps, offset=offset)
        self.adding = partial(kernels.add_and_norm, eps=eps, offset=offset)

    def forward(self, x: Tensor | Residual) -> Tensor:
        weight: Any = self._parameters["weight"]
        if isinstance(x, Residual):
            value, addend = x.value, x.addend
            if addend is not None and addend.shape == value.shape and self._fits(value) and self._fits(addend):
                x.value, normed = self.adding(value, addend, weight)
                x.addend = None
                return normed
            x = x.total()
        return self.fused(x, weight) if self._fits(x) else self.ordinary(x)

    def _fits(self, x: Tensor) -> bool:
        return x.dtype is self.dtype and x.shape[-1] == self.width


class Rotation:
    """Stands in for a model's `apply_rotary_pos_emb`."""

    def __init__(self, original: Callable[..., Any], kernels: Any) -> None:
        self.original, self.kernels = original, kernels
        self.turned: dict[tuple[int, int], int | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and [getattr(each, "ndim", None) for each in args] == [4, 4, 3, 3]:
            q, k, cos, sin = args
            if (widths := (q.shape[-1], cos.shape[-1])) not in self.turned:
                self.turned[widths] = self._columns_turned(*widths)
            alike = q.dtype is k.dtype is cos.dtype and q.shape[2:] == k.shape[2:] and cos.shape[1] == q.shape[2]
            if alike and (turned := self.turned[widths]):
                return self.kernels.rotate(q, k, cos, sin, turned)
        return self.original(*args, **kwargs)

    def _columns_turned(self, width: int, table: int) -> int | None:
        q, k = _random(2, 4, 3, width), _random(2, 2, 3, width, seed=1)
        cos, sin = _random(2, 3, table, seed=2), _random(2, 3, table, seed=3)

        def rotated(x: Tensor, turned: int) -> Tensor:
            first, second = x[..., :turned].chunk(2, -1)
            cosines, sines = (each[:, None].tile(turned // table) for each in (cos, sin))
            return torch.cat([x[..., :turned] * cosines + torch.cat([-second, first], -1) * sines, x[..., turned:]], -1)

        for turned in (table, 2 * table):
            fits = turned <= width and turned % 2 == 0
            if fits and _gives(partial(self.original, q, k, cos, sin), (rotated(q, turned), rotated(k, turned))):
                return turned
        return None


def with_fused_rotation(forward: Any, kernels: Any) -> Any:
    """A copy of an attention class's `forward` that calls a `Rotation`, or None. The class stays as it is."""
    if not isinstance(forward, types.FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__
    if wrapped := getattr(forward, "__wrapped__", None):  # a decorator holds it in a cell
        if not cells or (inner := with_fused_rotation(wrapped, kernels)) is None:
            return None
        cells = tuple(types.CellType(inner) if cell == types.CellType(wrapped) else cell for cell in cells)
    elif _ROTATION in forward.__code__.co_names and _ROTATION in names:
        names = names | {_ROTATION: Rotation(names[_ROTATION], kernels)}
    else:
        return None
    result = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    result.__kwdefaults__ = forward.__kwdefaults__
    return result


def gate_function(mlp: Any, inputs: tuple[str, ...]) -> str | None:
    """The name of f if `mlp` is `down_proj(f(gate) * up)`, where the layers `inputs` give gate and up."""
    others = [child for name, child in mlp.named_children() if name not in (*inputs, "down_proj")]
    if not _takes(mlp.forward, 1) or mlp._parameters or any(child.state_dict() for child in others):
        return None
    if any(isinstance(child, nn.Dropout) and child.training and child.p for child in others):
        return None
    # Values near 2 tell the two GELUs apart, and large ones meet any clamp.
    x = _random(1, 3, 64) * torch.tensor([[2.0], [20.0], [2000.0]], device="cpu")
    gate, up = x.flip(-1), x.roll(1, -1)
    outputs = (gate, up) if len(inputs) == 2 else (torch.cat([gate, up], -1),)
    probe = shallow_copy(mlp)
    for name, output in zip(inputs, outputs, strict=True):
        vars(probe)[name] = lambda given, output=output: output + (given - x).sum()
    vars(probe)["down_proj"] = lambda inner: inner.roll(2, -1)
    for name, function in GATE_FUNCTIONS.items():
        if _gives(partial(probe.forward, x), (function(gate) * up).roll(2, -1), 2e-5):
            return name
    return None


class GatedMLP(nn.Module):
    def __init__(self, gated: Callable[[Tensor], Tensor], down_proj: nn.Module) -> None:
        super().__init__()
        self.gated, self.down_proj = gated, down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gated(x))


def gate(x: Tensor, function: str) -> Tensor:
    """What `kernels.gate` computes."""
    first, second = x.chunk(2, -1)
    return GATE_FUNCTIONS[function](first) * second


def router_formula(router: Any, dtype: torch.dtype) -> tuple[int, bool, torch.dtype] | None:
    """The arguments with which `kernels.route` chooses what `router` does, for inputs of `dtype`."""
    count, held = getattr(router, "top_k", None), router.state_dict()
    if not isinstance(count, int) or held.keys() - {"bias"} != {"weight"} or not _takes(router.forward, 1):
        return None
    if held["weight"].dim() != 2 or held["weight"].dtype != dtype or not 0 < count <= len(held["weight"]):
        return None
    probe, width = shallow_copy(router), held["weight"].shape[1]
    tensors = {name: _random(*each.shape, seed=1 + each.dim()) for name, each in held.items()}
    x = _random(64, width) * torch.logspace(-1, 1, 64, device="cpu")[:, None] / width**0.5
    logits = F.linear(x, tensors["weight"], tensors.get("bias"))
    scores, ids = logits.topk(count)
    for renormalize, weights in ((True, scores.softmax(1)), (False, logits.softmax(1).gather(1, ids))):
        probe._parameters = router._parameters | tensors
        if _gives(partial(probe.forward, x), (logits, weights, ids)):
            probe._parameters |= {name: each.to(dtype) for name, each in tensors.items()}
            found, weights, _ = probe.forward(x.to(dtype))
            return (count, renormalize, weights.dtype) if found.dtype == dtype else None
    return None


class Router(nn.Module):
    def __init__(self, original: Any, formula: tuple[int, bool, torch.dtype], kernels: Any) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, getattr(original, "bias", None)
        self.ordinary, self.route, self.formula = original.forward, kernels.route, formula

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if x.dim() != 2:
            return self.ordinary(x)
        logits = F.linear(x, self.weight, self.bias)
        weights, ids = self.route(logits, *self.formula)
        return logits, weights, ids
