"""Float activations, quantized on the way, times MXFP4 weights. `config` tunes AMD kernels and is ignored."""

import torch
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, refusal

__all__ = ["gemm_a16wfp4", "gemm_a16wfp4_preshuffle"]
__getattr__ = missing_names(__name__)

_NAMES = "x - w w_scales y"
_PRESHUFFLED = _ops.QUANTIZE_X | _ops.W_SHUFFLED | _ops.W_GROUPED | _ops.W_SCALE_SHUFFLED


def gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    atomic_add: bool | None = False,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """`quantize(x)` times plain `w` [N, K/2]; `atomic_add` adds that to `y`.

    To leave `x` unquantized, use `aiter_go.weight_only_gemm`.
    """
    flags = _ops.QUANTIZE_X | _ops.ACCUMULATE if atomic_add and y is not None else _ops.QUANTIZE_X
    dtype = dtype or torch.get_default_dtype()
    return _ops.gemm(_NAMES, x, None, w, w_scales, flags=flags, dtype=dtype, out=y, precision=precision)


def gemm_a16wfp4_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    prequant: bool | None = True,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    skip_reduce: bool | None = False,
    *,
    precision: str = "exact",
) -> Tensor:
    """`quantize(x)` times shuffled `w` [N/16, 8K] with shuffled scales. `skip_reduce` is ignored too."""
    if not prequant:
        raise refusal("prequant=False (aiter_go.weight_only_gemm leaves x unquantized)")
    dtype = dtype or torch.get_default_dtype()
    return _ops.gemm(_NAMES, x, None, w, w_scales, flags=_PRESHUFFLED, dtype=dtype, out=y, precision=precision)
