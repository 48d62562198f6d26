"""The 16-bit product that scripts compare with. It is torch's."""

import torch
from torch import Tensor

from aiter_go import _composed
from aiter_go._compat import missing_names, refusal

__all__ = ["gemm_a16w16"]
__getattr__ = missing_names(__name__)


def gemm_a16w16(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    activation: str | None = None,
    skip_reduce: bool | None = False,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    """`x` [M, K] times `w` [N, K], plus `bias` [N]."""
    if activation:
        raise refusal(f"activation={activation!r} in gemm_a16w16")
    return _composed.deliver(_composed.linear("x w", x, w, bias, getattr(y, "dtype", dtype)), dtype, "y", y)


def _is_gluon_available() -> bool:
    """aiter's tests import this. Its Gluon kernel is for the gfx1250 alone."""
    return False
