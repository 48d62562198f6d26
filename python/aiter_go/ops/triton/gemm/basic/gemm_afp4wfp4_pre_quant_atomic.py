"""aiter's older name for `gemm_a16wfp4` with `atomic_add`."""

import torch
from torch import Tensor

from aiter_go._compat import missing_names
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4

__all__ = ["gemm_afp4wfp4_pre_quant"]
__getattr__ = missing_names(__name__)


def gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """Adds `quantize(x)` times plain `w` [N, K/2] to `y`."""
    return gemm_a16wfp4(x, w, w_scales, True, dtype, y, config, precision=precision)
