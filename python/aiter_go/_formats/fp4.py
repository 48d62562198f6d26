"""What MXFP4 and NVFP4 share: E2M1 codes [N, K / 2], and a byte of scale for each block of a row."""

import torch
from torch import Tensor

from aiter_go import _api, _ops
from aiter_go._formats.base import TILE, Format, Geometry, Held, Shapes, Tensors, ceil_div, round_up

ARGUMENT_NAMES = "x - codes scales out"  # for the product's errors
_SHUFFLED_FROM_K = 256  # in shorter rows, the padding of shuffled scales would outweigh the scales


class FP4(Format):
    block: int
    scale_dtype: torch.dtype
    quantizes_activations = can_shuffle = True

    def shapes(self, n: int, k: int, block: int) -> Shapes:
        return {
            "codes": ((n, ceil_div(k, 2)), (torch.uint8,)),
            "scales": ((n, ceil_div(k, block)), (self.scale_dtype,)),
        }

    def sizes(self, codes: Tensor, scales: Tensor) -> tuple[int, int, int]:
        return codes.shape[0], 2 * codes.shape[1], self.block

    def corners(self, row: int, column: int, block: int) -> dict[str, tuple[int, int]]:
        return {"codes": (row, column // 2), "scales": (row, column // block)}

    def decode_rows(self, tensors: Tensors, rows: Tensor, dtype: torch.dtype) -> Tensor:
        codes, scales = (tensors[role].view(torch.uint8).index_select(0, rows) for role in ("codes", "scales"))
        return self.decode(tensors | {"codes": codes, "scales": scales.view(self.scale_dtype)}, dtype)

    def encode(self, levels: Tensor, scales: Tensor, zeros: Tensor) -> Tensors:
        codes = _ops.round_to_e2m1(levels.T.contiguous()).view(torch.uint8)
        return {"codes": codes, "scales": self.encode_scales(scales.T.contiguous())}

    def encode_scales(self, scales: Tensor) -> Tensor:
        return scales.to(self.scale_dtype)

    def select(self, tensors: Tensors, rows: Tensor) -> Tensors:
        codes, scales = (tensors[role].view(torch.uint8)[rows] for role in ("codes", "scales"))
        return {"codes": codes.masked_fill_(rows[:, None] < 0, 0), "scales": scales.view(self.scale_dtype)}

    def padded(self, n: int, k: int, block: int) -> tuple[int, int]:
        return n, round_up(k, TILE)

    def flags(self, n: int, k: int, activations: bool) -> int:
        return _ops.W_SHUFFLED if n and n % TILE == 0 and k >= _SHUFFLED_FROM_K else 0

    def arrange(self, layout: Geometry, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        if layout.flags & _ops.W_SHUFFLED:
            return tensors | {"codes": _ops.shuffle_weight(tensors["codes"], 16, False)}
        return tensors

    def restore(self, layout: Geometry, held: Tensors) -> Tensors:
        return held | {"codes": _api.unshuffle_weight(held["codes"])} if layout.flags & _ops.W_SHUFFLED else held

    def gated_product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None, function: str) -> Tensor:
        return _api.weight_only_gemm(
            x,
            held["codes"],
            held["scales"].view(self.scale_dtype),
            shuffled=bool(layout.flags & _ops.W_SHUFFLED),
            global_scale=held.get("global_scale"),
            bias=bias,
            activation=function,
            precision=layout.precision,
        )
