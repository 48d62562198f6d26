"""aiter's older name for `batched_gemm_a16wfp4`."""

import torch
from torch import Tensor

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm.batched.batched_gemm_a16wfp4 import batched_gemm_a16wfp4

__all__ = ["batched_gemm_afp4wfp4_pre_quant"]
__getattr__ = missing_names(__name__)


def batched_gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """`quantize(x)` [B, M, K] times plain `w` [B, N, K/2] as [B, M, N]."""
    return batched_gemm_a16wfp4(x, w, w_scales, dtype, y, config)
