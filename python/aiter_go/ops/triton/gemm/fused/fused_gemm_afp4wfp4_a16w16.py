"""An MXFP4 product, and torch's 16-bit one beside it. `skip_reduce`, `config` and `use_aot` are ignored."""

import torch
from torch import Tensor

from aiter_go import _composed, _ops
from aiter_go._compat import missing_names, preshuffle_flags

__all__ = ["fused_gemm_afp4wfp4_a16w16"]
__getattr__ = missing_names(__name__)


def fused_gemm_afp4wfp4_a16w16(
    x_fp4: Tensor,
    w_fp4: Tensor,
    x_fp4_scale: Tensor,
    w_fp4_scale: Tensor,
    x_bf16: Tensor,
    w_bf16: Tensor,
    is_fp4_preshuffled: bool = True,
    bias_fp4: Tensor | None = None,
    bias_bf16: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    y_fp4: Tensor | None = None,
    y_bf16: Tensor | None = None,
    skip_reduce: bool | None = False,
    config: object = None,
    use_aot: bool | None = True,
) -> tuple[Tensor, Tensor]:
    """Returns both products with their biases. The first is `gemm_afp4wfp4_preshuffle`, or `gemm_afp4wfp4`."""
    dtype = dtype or torch.get_default_dtype()
    floats = _composed.linear("x_bf16 w_bf16", x_bf16, w_bf16, bias_bf16, getattr(y_bf16, "dtype", dtype))
    names, flags = "x_fp4 x_fp4_scale w_fp4 w_fp4_scale y_fp4", preshuffle_flags(x_fp4) if is_fp4_preshuffled else 0
    packed = _ops.gemm(
        names, x_fp4, x_fp4_scale, w_fp4, w_fp4_scale, flags=flags, dtype=dtype, out=y_fp4, bias=bias_fp4, beta=1.0
    )
    return packed, _composed.deliver(floats, dtype, "y_bf16", y_bf16)
