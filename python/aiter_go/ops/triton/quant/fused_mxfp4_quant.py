"""RMS norm and MXFP4 quantization in one launch."""

from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, scale_layout

__all__ = ["fused_rms_mxfp4_quant"]
__getattr__ = missing_names(__name__)


def fused_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float = 0.0,
    res1: Tensor | None = None,
    shuffle: bool | None = False,
    scale_shuffle_padding: bool | None = False,
    output_unquantized_inp1: bool = False,
    inargs: str = "auto",
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """Quantizes the fp32 RMS norm of `x1 + res1`, and normalises `x2`.

    Returns uint8 `(codes, scales)`, the unquantized norm, the norm of `x2`, and `x1 + res1`; those not asked for are
    None. `inargs` chooses among AMD kernels and is ignored.
    """
    layout = scale_layout(shuffle, scale_shuffle_padding)
    q, scale, out1, out2, out_res1 = _ops.norm_quantize(
        x1, x1_weight, x1_epsilon, x2, x2_weight, x2_epsilon, res1, layout, bool(output_unquantized_inp1)
    )
    return (q, scale), out1, out2, out_res1
