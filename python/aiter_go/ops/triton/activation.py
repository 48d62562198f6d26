"""A gated activation and MXFP4 quantization in one launch."""

from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, require_even, scale_layout

__all__ = ["act_mul_and_mxfp4_quant"]
__getattr__ = missing_names(__name__)


def act_mul_and_mxfp4_quant(
    x: Tensor, activation: str, scaling_mode: str = "even", shuffle: bool = False, scale_shuffle_padding: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantizes the fp32 `act(x[:, :K]) * x[:, K:]` to uint8 codes and scales, with "silu", "gelu" or "gelu_tanh"."""
    require_even(scaling_mode)
    return _ops.gated_quantize(x, activation, scale_layout(shuffle, scale_shuffle_padding))
