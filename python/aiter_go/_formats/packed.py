"""One layer's weights in 4 bits, in the plain layout that checkpoints use."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_go._formats.base import Tensors
from aiter_go._formats.scheme import Scheme


@dataclass(frozen=True)
class Packed:
    scheme: Scheme
    tensors: Tensors  # those of `Scheme.shapes`, and perhaps of `Format.optional` and `INPUT_STEPS`

    @classmethod
    def nearest(cls, weight: Tensor, scheme: Scheme, largest: float | None = None) -> "Packed":
        """Rounds `weight` [N, K] to nearest. A global scale is chosen for magnitudes up to `largest`."""
        n, k = weight.shape
        padding = (0, -k % scheme.block, 0, -n % scheme.spec.word)
        weight = pad(weight.detach(), padding) if any(padding) else weight.detach()
        return cls(scheme, scheme.spec.quantize(weight, scheme.block, largest))

    def decode(self, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """The weights [N, K], or those `rows`, bit for bit as their maker decodes them, with INPUT_STEPS folded in."""
        order, factors = self.tensors.get("input_order"), self.tensors.get("input_factors")
        spec, exact = self.scheme.spec, dtype if factors is None else torch.float32
        weight = spec.decode(self.tensors, exact) if rows is None else spec.decode_rows(self.tensors, rows, exact)
        if order is not None:
            weight = weight[:, order.argsort()]
        return weight if factors is None else (weight[:, : len(factors)] * factors).to(dtype)

    def to(self, device: torch.device | str) -> "Packed":
        return dataclasses.replace(self, tensors={role: tensor.to(device) for role, tensor in self.tensors.items()})

    def window(self, rows: range, columns: range) -> "Packed":
        """Part of the weights, which starts on a word and a block. Past their end, it holds zeros."""
        corners = self.scheme.spec.corners(rows.start, columns.start, self.scheme.block)
        shapes = self.scheme.shapes(len(rows), len(columns))
        cut = {role: _cut(self.tensors[role], corner, shapes[role][0]) for role, corner in corners.items()}
        if (factors := self.tensors.get("input_factors")) is not None:
            cut["input_factors"] = factors[columns.start : columns.stop]
        if (order := self.tensors.get("input_order")) is not None and (columns.start or len(columns) < len(order)):
            raise ValueError("a layer in act-order cannot be split by its inputs, as each group lies all over them")
        return dataclasses.replace(self, tensors=self.tensors | cut)


def _cut(x: Tensor, corner: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    part = x[corner[0] : corner[0] + shape[0], corner[1] : corner[1] + shape[1]]
    if part.shape == shape:
        return part
    bits = part.view(torch.uint8) if x.element_size() == 1 else part  # torch cannot pad float8
    return pad(bits, (0, shape[1] - part.shape[1], 0, shape[0] - part.shape[0])).view(x.dtype)


def as_bytes(x: Tensor) -> Tensor:
    """Views torch's dtypes for E2M1 pairs and E8M0 as the bytes that `Packed` holds."""
    return x.view(torch.uint8) if x.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu) else x


def check_tensor(what: object, x: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], use: str) -> None:
    """Against one entry of `Scheme.shapes`. A scalar may have any number of dimensions."""
    if x.dtype not in dtypes:
        raise ValueError(f"{what} has dtype {x.dtype}, expected {' or '.join(map(str, dtypes))} for {use}")
    if x.shape != shape and not (shape == () and x.numel() == 1):
        raise ValueError(f"{what} has shape {list(x.shape)}, expected {list(shape)} for {use}")
