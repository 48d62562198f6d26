"""An MXFP4 product in fp32, and then torch's multiply-add. `config` and `use_aot` are ignored."""

import torch
from torch import Tensor

from aiter_go import _composed, _ops
from aiter_go._compat import missing_names, preshuffle_flags

__all__ = ["fused_gemm_afp4wfp4_mul_add", "fused_gemm_afp4wfp4_preshuffle_add_mul"]
__getattr__ = missing_names(__name__)

_NAMES = "x x_scales w w_scales y"


def fused_gemm_afp4wfp4_mul_add(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    a: Tensor | float,
    b: Tensor | float,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    fuse_type: int | None = 0,
) -> Tensor:
    """`a * P + b`, or with `fuse_type=1` `a * b + P`, where P is as from `gemm_afp4wfp4`."""
    product = _ops.gemm(_NAMES, x, x_scales, w, w_scales, dtype=torch.float32)
    return _composed.deliver(_mul_add(product, a, b, fuse_type), dtype, "y", y)


def fused_gemm_afp4wfp4_preshuffle_add_mul(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    a: Tensor | float,
    b: Tensor | float,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    use_aot: bool | None = True,
    fuse_type: int | None = 0,
) -> Tensor:
    """`a * P + b`, or with `fuse_type=1` `a * b + P`, where P is as from `gemm_afp4wfp4_preshuffle`."""
    product = _ops.gemm(_NAMES, x, x_scales, w, w_scales, flags=preshuffle_flags(x), dtype=torch.float32)
    return _composed.deliver(_mul_add(product, a, b, fuse_type), dtype, "y", y)


def _mul_add(product: Tensor, a: Tensor | float, b: Tensor | float, fuse_type: int | None) -> Tensor:
    if fuse_type not in (0, 1):
        raise ValueError(f"fuse_type is {fuse_type!r}, expected 0 (a * product + b) or 1 (a * b + product)")
    a, b = _composed.one_or_each("a", a, product), _composed.one_or_each("b", b, product)
    return product + a * b if fuse_type else product * a + b
