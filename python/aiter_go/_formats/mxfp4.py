"""MXFP4: a power of two (E8M0) scales each block of 32."""

import torch
from torch import Tensor

from aiter_go import _api, _ops
from aiter_go._formats.base import Geometry, Held, Shapes, Tensors, round_up
from aiter_go._formats.fp4 import ARGUMENT_NAMES, FP4


class MXFP4(FP4):
    name = "mxfp4"
    block = 32
    scale_dtype = torch.uint8
    scale_powers = ()  # channel scales lower its layers' errors, but raise the model's: see docs/quantizing.md
    number = 1
    activation_kinds = ("quantize", "float", "packed")
    k_multiple = 2
    shuffled_by_default = True

    def quantize(self, weight: Tensor, block: int, largest: float | None) -> Tensors:
        codes, scales = _api.quantize(weight)
        return {"codes": codes.view(torch.uint8), "scales": scales.view(torch.uint8)}

    def encode_scales(self, scales: Tensor) -> Tensor:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return _api.dequantize(tensors["codes"], tensors["scales"], dtype)

    def has_finite_scales(self, tensors: Tensors) -> bool:
        return not (tensors["scales"] == 0xFF).any()

    def flags(self, n: int, k: int, activations: bool) -> int:
        shuffled = super().flags(n, k, activations)
        return shuffled | (_ops.W_SCALE_SHUFFLED if shuffled else 0) | (_ops.QUANTIZE_X if activations else 0)

    def held_shapes(self, layout: Geometry) -> Shapes:
        shapes = super().held_shapes(layout)
        if layout.flags & _ops.W_SCALE_SHUFFLED:
            shapes["scales"] = (layout.n, round_up(layout.k // self.block, 8)), (torch.uint8,)
        return shapes

    def arrange(self, layout: Geometry, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        if layout.flags & _ops.W_SCALE_SHUFFLED:
            tensors = tensors | {"scales": _api.e8m0_shuffle(tensors["scales"])[: layout.n]}
        return super().arrange(layout, tensors, dtype)

    def restore(self, layout: Geometry, held: Tensors) -> Tensors:
        if layout.flags & _ops.W_SCALE_SHUFFLED:
            held = held | {"scales": _api.e8m0_unshuffle(held["scales"], layout.n, layout.k // self.block)}
        return super().restore(layout, held)

    def round_rows(self, x: Tensor, input_scales: Tensor | None) -> Tensor:
        rounded = _api.dequantize(*_api.quantize(x.detach()), x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None) -> Tensor:
        weights, flags = (held["codes"], held["scales"]), layout.flags
        return _ops.gemm(
            ARGUMENT_NAMES, x, None, *weights, flags=flags, dtype=None, bias=bias, beta=1.0, precision=layout.precision
        )
