"""MXFP4 by MXFP4 products. `config` tunes AMD kernels and is ignored; the result is [M, N] even with `skip_reduce`."""

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, preshuffle_flags

__all__ = [
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_preshuffle",
    "gemm_afp4wfp4_preshuffled_scales",
    "gemm_afp4wfp4_preshuffled_weight_scales",
]
__getattr__ = missing_names(__name__)

_NAMES = "x x_scales w w_scales y"


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool | None = False,
    *,
    precision: str = "exact",
) -> Tensor:
    """`x` [M, K/2] times `w` [N, K/2], with nothing shuffled."""
    dtype = dtype or torch.get_default_dtype()
    return _ops.gemm(_NAMES, x, x_scales, w, w_scales, dtype=dtype, out=y, precision=precision)


def gemm_afp4wfp4_preshuffled_scales(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """`x` [M, K/2] times plain `w` [N, K/2], with both scales shuffled."""
    flags = _ops.X_SCALE_SHUFFLED | _ops.W_SCALE_SHUFFLED
    dtype = dtype or torch.get_default_dtype()
    return _ops.gemm(_NAMES, x, x_scales, w, w_scales, flags=flags, dtype=dtype, out=y, precision=precision)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool | None = False,
    *,
    precision: str = "exact",
) -> Tensor:
    """`x_fp4` [M, K/2] times shuffled weights [N/16, 8K]. `w_scales` are shuffled, and `x_scales` too from M = 32."""
    names, flags = "x_fp4 x_scales w_preshuf w_scales y", preshuffle_flags(x_fp4)
    dtype = dtype or torch.get_default_dtype()
    return _ops.gemm(names, x_fp4, x_scales, w_preshuf, w_scales, flags=flags, dtype=dtype, out=y, precision=precision)


def gemm_afp4wfp4_preshuffled_weight_scales(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """aiter's older name for `gemm_afp4wfp4_preshuffle`, with its older argument names."""
    flags = preshuffle_flags(x)
    dtype = dtype or torch.get_default_dtype()
    return _ops.gemm(_NAMES, x, x_scales, w, w_scales, flags=flags, dtype=dtype, out=y, precision=precision)
