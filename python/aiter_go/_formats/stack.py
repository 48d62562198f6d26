"""The weights of all experts of a layer, stacked as the grouped kernels read them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._experts import ExpertWeights
from aiter_go._formats.base import TILE, Held, Tensors
from aiter_go._formats.layout import KernelLayout
from aiter_go._formats.packed import Packed
from aiter_go._formats.scheme import Scheme

STACKED_ROLES = ("codes", "scales", "zeros", "global_scale", "input_scale", "global_divisor")
_SHUFFLED = _ops.W_SHUFFLED | _ops.W_SCALE_SHUFFLED


def is_stackable(scheme: Scheme, hidden: int, inner: int) -> bool:
    """Whether experts of those sizes need no padding."""
    return all(size > 0 and size % TILE == 0 and size % scheme.block == 0 for size in (hidden, inner))


class StackLayout:
    """For one of the two products of `count` experts. It holds no tensors, and state dicts store it.

    An expert has `parts` layers [n, k], such as gate and up, whose rows follow each other. Each lies as `KernelLayout`
    has it, under a first axis of experts. Scalars become [count, parts].
    """

    def __init__(self, scheme: Scheme, count: int, parts: int, n: int, k: int, shuffled: bool) -> None:
        self.scheme, self.count, self.parts, self.n, self.k, self.shuffled = scheme, count, parts, n, k, shuffled
        self.part = KernelLayout(scheme, n, k, shuffled)
        self._rows_axis = scheme.spec.rows_axis
        self._scale_dtype = scheme.shapes(n, k)["scales"][1][0]

    def __reduce__(self) -> tuple[Any, ...]:
        return StackLayout, (self.scheme, self.count, self.parts, self.n, self.k, self.shuffled)

    @classmethod
    def pair(cls, scheme: Scheme, count: int, hidden: int, rows: int, parts: int, inner: int) -> list["StackLayout"]:
        """Up, of `parts` layers [rows, hidden], and down [hidden, inner]. The kernels need both shuffled or neither."""
        sizes = (parts, rows, hidden), (1, hidden, inner)
        shuffled = all(KernelLayout(scheme, n, k).flags & _SHUFFLED for _, n, k in sizes)
        return [cls(scheme, count, *each, shuffled) for each in sizes]

    def empty(self, like: Packed, scale_dtype: torch.dtype | None = None) -> Tensors:
        """Uninitialised, on the device of one part's weights, with their optional roles and their scales' dtype."""
        shapes, held = self.scheme.spec.held_shapes(self.part), {}
        for role, tensor in like.tensors.items():
            shape, dtypes = shapes.get(role, ((), (tensor.dtype,)))
            joined = [size * (self.parts if axis == self._rows_axis else 1) for axis, size in enumerate(shape)]
            dtype = next((each for each in (scale_dtype, tensor.dtype) if each in dtypes), dtypes[0])
            held[role] = tensor.new_empty(self.count, *joined or [self.parts], dtype=dtype)
        return held

    def views(self, held: Held, expert: int) -> list[Tensors]:
        """The tensors of each of an expert's parts, in the layout `self.part`."""
        own = {role: held[role][expert] for role in STACKED_ROLES if held.get(role) is not None}
        cut = {role: x.chunk(self.parts, self._rows_axis) if x.dim() == 2 else x for role, x in own.items()}
        return [{role: pieces[part] for role, pieces in cut.items()} for part in range(self.parts)]

    def store(self, held: Held, expert: int, parts: Sequence[Packed]) -> None:
        for views, packed in zip(self.views(held, expert), parts, strict=True):
            for role, tensor in self.scheme.spec.arrange(self.part, packed.tensors, torch.float32).items():
                views[role].copy_(tensor)

    def weights(self, held: Held, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> ExpertWeights:
        """For activations of `dtype`."""
        scales, overall = held["scales"], held.get("global_scale")
        if self._scale_dtype is torch.float8_e4m3fn:
            scales = scales.view(self._scale_dtype)
        elif scales.dtype is torch.bfloat16 and dtype is torch.float16:
            scales = scales.to(dtype)
        if overall is not None and self.parts == 1:
            overall = overall[:, 0]
        return ExpertWeights(held["codes"], scales, held.get("zeros"), overall, bias, self.shuffled)
