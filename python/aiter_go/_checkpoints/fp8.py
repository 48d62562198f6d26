"""Layers in FP8, which mixed checkpoints have beside their 4-bit ones. We have no product for them, and decode them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aiter_go._checkpoints.files import Entry, Folder
from aiter_go._checkpoints.makers.base import Block
from aiter_go._formats import FLOATS
from aiter_go._formats.base import ceil_div

DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
SCALES = ("weight_scale", "weight_scale_inv", "scale")  # each multiplies the codes, whatever its name says

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_USUAL_BLOCKS = ((1, 32), (128, 128))  # MXFP8's and DeepSeek's, which some configs leave out
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class FP8Layer:
    folder: Folder
    entries: dict[str, Entry]  # "codes" and "scales"
    shape: tuple[int, int]
    block: Block  # the whole shape for one scale, and one row for a scale for each output

    @classmethod
    def checked(cls, folder: Folder, codes: Entry, scales: Entry, blocks: tuple[Block, ...]) -> "FP8Layer":
        """The shape of `scales` picks the block. Alone it cannot tell its size, as the last block may be short."""
        if codes.mapped.dim() != 2 or not codes.mapped.numel():
            raise ValueError(f"{codes} has shape {list(codes.mapped.shape)}, expected a matrix for a layer in FP8")
        if scales.mapped.dtype not in (*FLOATS, *_EXPONENTS):
            raise ValueError(f"{scales} has dtype {scales.mapped.dtype}, expected floats or E8M0 for a layer in FP8")
        (n, k), found = codes.mapped.shape, tuple(scales.mapped.shape)
        grids = {
            block: (ceil_div(n, block[0]), ceil_div(k, block[1])) for block in ((n, k), (1, k), *blocks, *_USUAL_BLOCKS)
        }
        for block, (rows, columns) in grids.items():
            vectors = [(rows,), *[()] * (rows == 1)] * (columns == 1)
            if found in ((rows, columns), (rows, 1, columns, 1), *vectors):
                return cls(folder, {"codes": codes, "scales": scales}, (n, k), block)
        choices = " or ".join(str(list(grid)) for grid in dict.fromkeys(grids.values()))
        raise ValueError(f"{scales} has shape {list(found)}, expected {choices} for FP8 [{n}, {k}]")

    def decode(self, dtype: torch.dtype) -> Tensor:
        """A few rows at a time, as the products are in fp32."""
        (n, k), (height, width) = self.shape, self.block
        codes, scales = self.folder.read(self.entries["codes"]), self.folder.read(self.entries["scales"])
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype in _EXPONENTS else scales
        scales = scales.float().reshape(ceil_div(n, height), -1)
        if not scales.isfinite().all():
            raise ValueError(f"{self.entries['scales']} holds NaN or infinity, expected finite scales")
        weight, step = codes.new_empty(n, k, dtype=dtype), ceil_div(_WEIGHTS_AT_ONCE, k)
        for start in range(0, n, step):
            rows = torch.arange(start, min(start + step, n), device=codes.device)
            factors = scales[rows // height] if width >= k else scales[rows // height].repeat_interleave(width, 1)
            weight[start : start + step] = codes[start : start + step].float() * factors[:, :k]
        return weight
