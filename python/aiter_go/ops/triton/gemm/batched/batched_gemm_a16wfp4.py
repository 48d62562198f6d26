"""Batches of float activations, quantized on the way, times MXFP4 weights. `config` is ignored."""

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, refusal

__all__ = ["batched_gemm_a16wfp4", "batched_gemm_a16wfp4_fake_tensor"]
__getattr__ = missing_names(__name__)


def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    transpose_bm: bool | None = False,
    prequant: bool | None = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """`quantize(x)` [B, M, K] times plain `w` [B, N, K/2] as [B, M, N], or with `transpose_bm` as [M, B, N]."""
    if not prequant:
        raise refusal("prequant=False")
    if y_scale is not None:
        raise refusal("y_scale, which is for FP8 results")
    dtype = dtype or torch.get_default_dtype()
    return _ops.batched_gemm("x - w w_scales y", x, None, w, w_scales, _ops.QUANTIZE_X, bool(transpose_bm), dtype, y)


# The operator takes meta and fake tensors as it is.
batched_gemm_a16wfp4_fake_tensor = batched_gemm_a16wfp4
