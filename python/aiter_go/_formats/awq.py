"""AWQ's int4: codes [K, N / 8] in words of eight rows, with a 16-bit scale and a zero point for each group."""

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
        shifts = (rows % 2 * 16 + rows % 8 // 2 * 4).int()
        codes, zeros = (tensors[role].index_select(1, rows // 8) >> shifts & 15 for role in ("codes", "zeros"))
        steps = codes.unflatten(0, (len(zeros), len(codes) // len(zeros))) - zeros[:, None]
        return (steps * scales).flatten(0, 1).T.to(dtype)

    def padded(self, n: int, k: int, block: int) -> tuple[int, int]:
        return round_up(n, TILE), round_up(k, block)

    def arrange(self, layout: Geometry, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        return tensors if dtype == torch.float32 else tensors | {"scales": cast_if_exact(tensors["scales"], dtype)}

    def widened(self, tensors: Tensors) -> Tensors:
        return tensors | {"scales": tensors["scales"].bfloat16()}

    def product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None) -> Tensor:
        scales = held["scales"]
        if x.dtype is not scales.dtype:
            if x.dtype is torch.float32:
                return self.product(layout, x.to(scales.dtype), held, bias).float()
            if x.dtype is torch.float16:  # bf16 takes scales of either type
                scales = scales.half()
        extra = layout.n - layout.out_features
        if extra and bias is not None:
            bias = pad(bias, (0, extra))
        y = _api.awq_gemm(x, held["codes"], scales, held["zeros"], bias=bias, precision=layout.precision)
        return y[..., : layout.out_features].contiguous() if extra else y
