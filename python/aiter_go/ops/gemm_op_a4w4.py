"""MXFP4 by MXFP4 products with shuffled scales."""

from torch import Tensor

from aiter_go import _ops
from aiter_go._api import _A4W4_SHUFFLED, gemm_a4w4
from aiter_go._compat import missing_names

__all__ = ["gemm_a4w4", "gemm_a4w4_asm", "gemm_a4w4_blockscale"]
__getattr__ = missing_names(__name__)


def gemm_a4w4_asm(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor,
    kernelName: str = "",
    bias: Tensor | None = None,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    log2_k_split: int | None = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """`gemm_a4w4` into the first M rows of `out`. `kernelName` and `log2_k_split` tune AMD kernels and are ignored."""
    return gemm_a4w4(
        A, B, A_scale, B_scale, bias, alpha=alpha, beta=beta, bpreshuffle=bpreshuffle, out=out, precision=precision
    )


def gemm_a4w4_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    splitK: int = 0,
    kernelName: str = "",
    *,
    precision: str = "exact",
) -> Tensor:
    """`gemm_a4w4` into the first M rows of `Out`. `splitK` and `kernelName` tune AMD kernels and are ignored."""
    names = "XQ x_scale WQ w_scale Out"
    return _ops.gemm(names, XQ, x_scale, WQ, w_scale, flags=_A4W4_SHUFFLED, out=Out, precision=precision)
