"""One layer's weights as the kernels read them fastest: padded, and shuffled where that pays."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_go import _ops
from aiter_go._formats.base import ROLES, Held, Tensors, cast_if_exact, check_precision
from aiter_go._formats.packed import Packed
from aiter_go._formats.scheme import Scheme


class KernelLayout:
    """Holds no tensors, so that any kind of layer can keep them in its own way.

    State dicts store this layout: what it is for given sizes must not change.
    """

    def __init__(
        self, scheme: Scheme, out_features: int, in_features: int, shuffled: bool = True, precision: str = "exact"
    ) -> None:
        self.scheme, self.out_features, self.in_features = scheme, out_features, in_features
        self.spec, self.block, self.activations = scheme.spec, scheme.block, scheme.activations
        self.n, self.k = self.spec.padded(out_features, in_features, self.block)
        self.flags = self.spec.flags(self.n, self.k, self.activations)
        self.shuffled, self.precision = shuffled, check_precision(precision)
        if not shuffled:
            self.flags &= ~(_ops.W_SHUFFLED | _ops.W_SCALE_SHUFFLED)

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelLayout, (self.scheme, self.out_features, self.in_features, self.shuffled, self.precision)

    def with_precision(self, precision: str) -> "KernelLayout":
        return KernelLayout(self.scheme, self.out_features, self.in_features, self.shuffled, precision)

    def empty(self, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensors:
        """Weights of zero, for activations of `dtype`."""
        return {
            role: torch.zeros(shape, dtype=dtype if dtype in dtypes else dtypes[0], device=device)
            for role, (shape, dtypes) in self.spec.held_shapes(self).items()
        }

    def arrange(self, packed: Packed, dtype: torch.dtype) -> Tensors:
        """Copies the weights into this layout, on the device where they are, for activations of `dtype`."""
        padded = packed.window(range(self.n), range(self.k)).tensors
        held = self.spec.arrange(self, padded, dtype)
        if "input_factors" in held:
            held["input_factors"] = cast_if_exact(held["input_factors"], dtype)
        return {role: _own(tensor, packed.tensors[role]) for role, tensor in held.items()}

    def _padded(self, held: Held) -> Packed:
        tensors = {role: held[role] for role in ROLES if held.get(role) is not None}
        return Packed(self.scheme, self.spec.restore(self, tensors))

    def restore(self, held: Held) -> Packed:
        """Undoes `arrange`."""
        return self._padded(held).window(range(self.out_features), range(self.in_features))

    def decode(self, held: Held, dtype: torch.dtype) -> Tensor:
        return self._padded(held).decode(dtype)[: self.out_features, : self.in_features].contiguous()

    def decode_rows(self, held: Held, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Those of the weights, in time that grows with their number alone if the layout is not shuffled."""
        whole_blocks = self._padded(held).window(range(self.out_features), range(self.k))
        return whole_blocks.decode(dtype, rows)[:, : self.in_features].contiguous()

    def product(self, x: Tensor, held: Held, bias: Tensor | None = None) -> Tensor:
        """`x @ W.T + bias`, from [..., in_features] to [..., out_features]."""
        return self.spec.product(self, self._input(x, held), held, bias)

    def gated_product(self, x: Tensor, held: Held, bias: Tensor | None, function: str) -> Tensor:
        """See `Format.gated_product`."""
        return self.spec.gated_product(self, self._input(x, held), held, bias, function)

    def _input(self, x: Tensor, held: Held) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"input has shape {list(x.shape)}, expected [..., {self.in_features}]")
        if (factors := held.get("input_factors")) is not None:
            x = (x * factors).to(x.dtype)
        if (order := held.get("input_order")) is not None:
            x = x.index_select(-1, order)
        return x if self.k == self.in_features else pad(x, (0, self.k - self.in_features))


def _own(x: Tensor, source: Tensor) -> Tensor:
    """`x`, or a copy unless it fills a storage that is not that of `source`."""
    storage = x.untyped_storage()
    is_own = storage is not source.untyped_storage() and storage.nbytes() == x.nbytes and x.is_contiguous()
    return x if is_own else x.clone(memory_format=torch.contiguous_format)
