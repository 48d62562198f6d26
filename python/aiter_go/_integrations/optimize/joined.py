"""Layers that read the same input, as one product. Each keeps its part of the joined tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aiter_go._formats import KernelLayout
from aiter_go._formats.base import TILE
from aiter_go._nn.linear import QuantizedLinear

_BY_OUTPUT = ("codes", "scales", "zeros")


class FloatProduct:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class PackedProduct:
    def __init__(self, layout: KernelLayout, held: dict[str, Any], bias: Tensor | None) -> None:
        self.layout, self.held, self.bias = layout, held, bias
        overall = held.get("global_scale")
        by_row = overall is not None and overall.dim() > 0
        # Products of one kind share their kernels.
        self.kind: tuple[Any, ...] = layout.scheme, layout.n, layout.k, layout.precision, bias is None, by_row

    def __call__(self, x: Tensor) -> Tensor:
        return self.layout.product(x, self.held, self.bias)

    def can_gate(self, dtype: torch.dtype) -> bool:
        """Whether the fast kernels can pair its halves, for inputs of `dtype`."""
        return not (self.layout.out_features % (2 * TILE) or self.layout.activations or dtype is torch.float32)


class GatedProduct(PackedProduct):
    """`function` of the first half of a product's outputs times the second half, within its kernel."""

    def __init__(self, product: PackedProduct, function: str) -> None:
        super().__init__(product.layout, product.held, product.bias)
        self.function = function
        self.kind += (function,)

    def __call__(self, x: Tensor) -> Tensor:
        return self.layout.gated_product(x, self.held, self.bias, self.function)


def join(layers: Sequence[Any]) -> FloatProduct | PackedProduct | None:
    """The product that gives the outputs of `layers` side by side. None unless they are plain layers of one kind."""
    first = layers[0]
    if type(first) not in (nn.Linear, QuantizedLinear) or any(_kind(layer) != _kind(first) for layer in layers):
        return None
    if type(first) is nn.Linear:
        if type(first.weight) is not nn.Parameter:  # another library's quantized or sharded tensor
            return None
        return FloatProduct(_gather([layer.weight for layer in layers], 0), _bias(layers))

    width = sum(layer.out_features for layer in layers)
    layout = KernelLayout(first._scheme, width, first.in_features, precision=first.precision)
    tensors = [{role: each for role, each in layer._buffers.items() if each is not None} for layer in layers]
    if len(layers) == 1:
        return PackedProduct(layout, first._buffers, first.bias)
    if any(layer._layout.flags != layout.flags or layer._layout.n != layer.out_features for layer in layers):
        return None
    for role in tensors[0].keys() - {*_BY_OUTPUT, "global_scale", "global_divisor"}:  # these apply to the input
        if not all(torch.equal(each[role], tensors[0][role]) for each in tensors):
            return None
    held = dict(first._buffers)
    for role in tensors[0].keys() & _BY_OUTPUT:
        held[role] = _gather([each[role] for each in tensors], layout.spec.rows_axis)
    if "global_scale" in tensors[0] and len({float(layer.global_scale) for layer in layers}) > 1:
        held["global_scale"] = torch.cat([layer.global_scale.expand(layer.out_features) for layer in layers])
    return PackedProduct(layout, held, _bias(layers))


def _kind(layer: Any) -> tuple[Any, ...]:
    tensors = [*layer.named_parameters(), *layer.named_buffers()]
    held = [(name, type(each), each.dtype, each.device) for name, each in tensors if name != "global_divisor"]
    return type(layer), *(getattr(layer, name, None) for name in ("in_features", "_scheme", "precision")), held


def _bias(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else _gather([layer.bias for layer in layers], 0)


def _gather(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenates them and points each at its part, so that there is one copy and a write to a part shows."""
    if len(tensors) == 1:
        return tensors[0]
    whole = torch.cat([each.detach() for each in tensors], dim)
    for each, part in zip(tensors, whole.split([each.shape[dim] for each in tensors], dim), strict=True):
        # Through DLPack, a part gets a storage of its own: savers refuse tensors that share one, or write all of it.
        with torch.inference_mode(each.is_inference()):
            each.data = torch.from_dlpack(part)
    return whole


class _Outputs:
    """Holds a joined product's result from the first of its layers that is called until the last."""

    def __init__(self, product: Callable[[Tensor], Tensor], widths: list[int]) -> None:
        self.product, self.widths = product, widths
        self.input: Tensor | None = None
        self.waiting: dict[int, Tensor] = {}

    def take(self, index: int, x: Tensor) -> Tensor:
        if x is not self.input or index not in self.waiting:
            self.input, self.waiting = x, dict(enumerate(self.product(x).split_with_sizes(self.widths, -1)))
        output = self.waiting.pop(index)
        if not self.waiting:
            self.input = None
        return output


class Part(nn.Module):
    """Stands in for one of the joined layers."""

    def __init__(self, layer: nn.Module, outputs: _Outputs, index: int) -> None:
        super().__init__()
        vars(self).update(layer=layer, outputs=outputs, index=index)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)  # models look at `weight.dtype` and the like

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs.take(self.index, x)


def parts(layers: Sequence[Any], product: Callable[[Tensor], Tensor]) -> list[Part]:
    outputs = _Outputs(product, [layer.out_features for layer in layers])
    return [Part(layer, outputs, index) for index, layer in enumerate(layers)]
