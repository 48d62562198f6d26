"""The MXFP4 quantizer that returns plain bytes."""

from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, require_even

__all__ = ["dynamic_mxfp4_quant"]
__getattr__ = missing_names(__name__)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Quantizes [M, K] to uint8 codes [M, K/2] and uint8 scales [M, ceil(K/32)]."""
    require_even(scaling_mode)
    return _ops.quantize(x, "even", "plain", False)
