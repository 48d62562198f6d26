"""An MXFP4 product that torch cuts into the keys and values of D heads. `config` is ignored."""

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, preshuffle_flags

__all__ = ["fused_gemm_afp4wfp4_preshuffle_split_cat", "fused_gemm_afp4wfp4_split_cat"]
__getattr__ = missing_names(__name__)

_NAMES = "x x_scale w w_scale result"


def fused_gemm_afp4wfp4_split_cat(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    S1: int,
    S2: int,
    dtype: torch.dtype | None = torch.bfloat16,
    config: object = None,
) -> tuple[Tensor, Tensor]:
    """Cuts `gemm_afp4wfp4`'s result into [M, D, S1] and [M, D, S2], and appends `y` [M, D, S3] to the first."""
    product = _ops.gemm(_NAMES, x, x_scale, w, w_scale, dtype=dtype or torch.get_default_dtype())
    return _split_cat(product, y, S1, S2)


def fused_gemm_afp4wfp4_preshuffle_split_cat(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    S1: int,
    S2: int,
    dtype: torch.dtype | None = torch.bfloat16,
    config: object = None,
) -> tuple[Tensor, Tensor]:
    """`fused_gemm_afp4wfp4_split_cat` on the layouts of `gemm_afp4wfp4_preshuffle`."""
    dtype = dtype or torch.get_default_dtype()
    return _split_cat(_ops.gemm(_NAMES, x, x_scale, w, w_scale, flags=preshuffle_flags(x), dtype=dtype), y, S1, S2)


def _split_cat(product: Tensor, y: Tensor, first: int, second: int) -> tuple[Tensor, Tensor]:
    y = _ops.as_tensor("y", y)
    if y.dim() != 3 or min(first, second) < 0 or product.shape != (y.shape[0], y.shape[1] * (first + second)):
        raise ValueError(
            f"y has shape {list(y.shape)}, S1 is {first} and S2 is {second}, "
            f"expected [M, D, S3] with [M, D * (S1 + S2)] = {list(product.shape)}"
        )
    keys, values = product.view(*y.shape[:2], first + second).split([first, second], -1)
    return torch.cat([keys, y.to(product.dtype)], -1), values.contiguous()
