"""The 16-bit product that adds to its output. It is torch's."""

import torch
from torch import Tensor

from aiter_go import _composed
from aiter_go._compat import missing_names

__all__ = ["gemm_a16w16_atomic"]
__getattr__ = missing_names(__name__)


def gemm_a16w16_atomic(
    x: Tensor, w: Tensor, dtype: torch.dtype | None = torch.bfloat16, y: Tensor | None = None, config: object = None
) -> Tensor:
    """Adds `x` [M, K] times `w` [N, K] to `y`."""
    product = _composed.linear("x w", x, w, None, dtype if y is None else torch.float32)
    return _composed.deliver(product if y is None else product + y, dtype, "y", y)
