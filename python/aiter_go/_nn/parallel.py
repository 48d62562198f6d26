"""A packed layer split over the processes of a torch.distributed group."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from aiter_go._formats.base import ceil_div
from aiter_go._nn.linear import QuantizedLinear


def _summed(x: Tensor, group: Any) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


class _Share(torch.autograd.Function):
    """Marks a tensor that all ranks hold alike and use differently, so that its gradient is their sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _summed(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad, None


class _Split(nn.Module):
    def __init__(self, layer: QuantizedLinear, group: Any, axis: str) -> None:
        super().__init__()
        if not isinstance(layer, QuantizedLinear):
            raise TypeError(f"layer is a {type(layer).__name__}, expected a QuantizedLinear")
        self.in_features, self.out_features, self._group = layer.in_features, layer.out_features, group
        # Both axes are cut by one rule, so that a column-parallel layer's output fits a row-parallel layer's input.
        size, unit = getattr(layer, axis), math.lcm(layer._scheme.block, 32)
        rank, ranks, blocks = dist.get_rank(group), dist.get_world_size(group), ceil_div(size, unit)
        if rank < 0:
            raise ValueError("group does not hold this process, expected one that does")
        if blocks < ranks:
            raise ValueError(f"layer has {axis}={size}, expected a block of {unit} for each of {ranks} ranks")
        self.part = range(blocks * rank // ranks * unit, min(blocks * (rank + 1) // ranks * unit, size))

    def _keep(self, layer: QuantizedLinear, rows: range, columns: range, bias: nn.Parameter | None) -> None:
        self._shard = QuantizedLinear._empty(layer._scheme, len(rows), len(columns), bias, layer._dtype)
        self._shard._store(layer._packed().window(rows, columns))


def _copy_of_bias(layer: QuantizedLinear, rows: range) -> nn.Parameter | None:
    if layer.bias is None:
        return None
    return nn.Parameter(layer.bias.detach()[rows.start : rows.stop].clone(), layer.bias.requires_grad)


class ColumnParallelLinear(_Split):
    """Keeps this rank's share of the outputs of `layer`, which all ranks of `group` pass alike.

    Every rank gives the whole input, and gets the outputs in the range `part`, or all of them with `gather_output`.
    """

    def __init__(self, layer: QuantizedLinear, group: Any = None, *, gather_output: bool = False) -> None:
        super().__init__(layer, group, "out_features")
        self._gather_output = gather_output
        self._keep(layer, self.part, range(self.in_features), _copy_of_bias(layer, self.part))

    def forward(self, input: Tensor) -> Tensor:
        y = self._shard(_Share.apply(input, self._group))
        if self._gather_output:  # as a sum, because gloo gathers equal parts only
            return _Sum.apply(pad(y, (self.part.start, self.out_features - self.part.stop)), self._group)
        return y


class RowParallelLinear(_Split):
    """Keeps this rank's share of the inputs of `layer`, which all ranks of `group` pass alike.

    Every rank gives the inputs in the range `part`, or all of them with `split_input`, and gets the whole output.
    """

    def __init__(self, layer: QuantizedLinear, group: Any = None, *, split_input: bool = False) -> None:
        super().__init__(layer, group, "in_features")
        self._split_input = split_input
        self._keep(layer, range(self.out_features), self.part, None)
        self.bias = _copy_of_bias(layer, range(self.out_features))

    def forward(self, input: Tensor) -> Tensor:
        expected = self.in_features if self._split_input else len(self.part)
        if input.shape[-1:] != (expected,):
            raise ValueError(f"input has shape {list(input.shape)}, expected [..., {expected}]")
        if self._split_input:
            input = _Share.apply(input, self._group)[..., self.part.start : self.part.stop]
        partial = self._shard(input)
        y = _Sum.apply(partial.float(), self._group)
        return (y if self.bias is None else y + self.bias).to(partial.dtype)
