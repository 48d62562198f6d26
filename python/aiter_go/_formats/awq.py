"""AWQ's int4: codes [K, N / 8] in words of eight rows, with a 16-bit scale and a zero point for each group."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_go import _api
from aiter_go._formats.base import (
    TILE,
    Format,
    Geometry,
    Held,
    Shapes,
    Tensors,
    cast_if_exact,
    ceil_div,
    round_up,
)


class AWQ(Format):
    name = "awq"
    block = None
    word = 8
    scale_powers = (0, 0.35, 0.5, 0.65)
    number = 3
    dtypes = (torch.bfloat16, torch.float16)
    rows_axis = 1

    def shapes(self, n: int, k: int, block: int) -> Shapes:
        groups, words = ceil_div(k, block), ceil_div(n, self.word)
        return {
            "codes": ((k, words), (torch.int32,)),
            "scales": ((groups, n), (torch.float16, torch.bfloat16)),
            "zeros": ((groups, words), (torch.int32,)),
        }

    def sizes(self, codes: Tensor, scales: Tensor) -> tuple[int, int, int]:
        return self.word * codes.shape[1], codes.shape[0], max(codes.shape[0] // max(scales.shape[0], 1), 1)

    def corners(self, row: int, column: int, block: int) -> dict[str, tuple[int, int]]:
        group, word = column // block, row // self.word
        return {"codes": (column, word), "scales": (group, row), "zeros": (group, word)}

    def quantize(self, weight: Tensor, block: int, largest: float | None) -> Tensors:
        codes, scales, zeros = _api.quantize_awq(weight, block)
        return {"codes": codes, "scales": scales, "zeros": zeros}

    def encode(self, levels: Tensor, scales: Tensor, zeros: Tensor) -> Tensors:
        def words(nibbles: Tensor) -> Tensor:
            columns = pad(nibbles.to(torch.uint8), (0, -nibbles.shape[1] % self.word)).unflatten(1, (-1, self.word))
            pairs = columns[..., [0, 4, 1, 5]] | columns[..., [2, 6, 3, 7]] << 4
            return pairs.flatten(1).contiguous().view(torch.int32)

        codes = (levels.unflatten(0, (len(zeros), -1)) + zeros[:, None]).flatten(0, 1)
        return {"codes": words(codes), "scales": pad(scales, (0, -scales.shape[1] % self.word)), "zeros": words(zeros)}

    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        return _api.awq_dequantize(tensors["codes"], tensors["scales"], tensors["zeros"]).T.to(dtype)

    def has_finite_scales(self, tensors: Tensors) -> bool:
        return bool(tensors["scales"].isfinite().all())

    def decode_rows(self, tensors: Tensors, rows: Tensor, dtype: torch.dtype) -> Tensor:
        scales = tensors["scales"].index_select(1, rows)[:, None]
        codes, zeros = (_nibbles(tensors[role], rows) for role in ("codes", "zeros"))
        steps = codes.unflatten(0, (len(zeros), len(codes) // len(zeros))) - zeros[:, None]
        return (steps * scales).flatten(0, 1).T.to(dtype)

    def select(self, tensors: Tensors, rows: Tensor) -> Tensors:
        places = pad(rows.clamp(min=0), (0, -len(rows) % self.word)).view(-1, self.word).T

        def words(role: str) -> Tensor:
            parts = (_nibbles(tensors[role], each) << _shift(place) for place, each in enumerate(places))
            return functools.reduce(torch.bitwise_or, parts)

        scales = tensors["scales"][:, rows].masked_fill_(rows < 0, 0)
        return {"codes": words("codes"), "scales": scales, "zeros": words("zeros")}

    def padded(self, n: int, k: int, block: int) -> tuple[int, int]:
        return round_up(n, TILE), round_up(k, block)

    def arrange(self, layout: Geometry, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        return tensors if dtype == torch.float32 else tensors | {"scales": cast_if_exact(tensors["scales"], dtype)}

    def widened(self, tensors: Tensors) -> Tensors:
        return tensors | {"scales": tensors["scales"].bfloat16()}

    def product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None) -> Tensor:
        if x.dtype is torch.float32:
            return self.product(layout, x.to(held["scales"].dtype), held, bias).float()
        extra = layout.n - layout.out_features
        if extra and bias is not None:
            bias = pad(bias, (0, extra))
        y = _api.awq_gemm(x, *_operands(held, x.dtype), bias=bias, precision=layout.precision)
        return y[..., : layout.out_features].contiguous() if extra else y

    def gated_product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None, function: str) -> Tensor:
        return _api.awq_gemm(x, *_operands(held, x.dtype), bias=bias, activation=function, precision=layout.precision)


def _operands(held: Held, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The kernels take fp16 scales under bf16 activations, but not the reverse."""
    return held["codes"], held["scales"].half() if dtype is torch.float16 else held["scales"], held["zeros"]


def _shift(row: Any) -> Any:
    """Where a row lies in its word."""
    return row % 2 * 16 + row % 8 // 2 * 4


def _nibbles(words: Tensor, rows: Tensor) -> Tensor:
    return words.index_select(1, rows // 8) >> _shift(rows).int() & 15
