"""FP8 activations times MXFP4 weights. `config` tunes AMD kernels and is ignored."""

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names

__all__ = ["gemm_a8wfp4"]
__getattr__ = missing_names(__name__)


def gemm_a8wfp4(
    x: Tensor,
    w: Tensor,
    y: Tensor | None,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    config: object = None,
) -> Tensor:
    """`float8_e4m3fn` `x` [M, K], times its fp32 `x_scales` [M, 1], times plain `w` [N, K/2], into `y` if given."""
    return _ops.fp8_gemm("x x_scales w w_scales y", x, x_scales, w, w_scales, dtype or torch.get_default_dtype(), y)
