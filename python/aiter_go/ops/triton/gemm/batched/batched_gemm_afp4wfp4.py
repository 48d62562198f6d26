"""Batches of MXFP4 by MXFP4 products. `config` tunes AMD kernels and is ignored."""

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names

__all__ = ["batched_gemm_afp4wfp4"]
__getattr__ = missing_names(__name__)


def batched_gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """`x` [B, M, K/2] times `w` [B, N, K/2] as [B, M, N], with nothing shuffled."""
    dtype = dtype or torch.get_default_dtype()
    return _ops.batched_gemm("x x_scales w w_scales y", x, x_scales, w, w_scales, 0, False, dtype, y)
