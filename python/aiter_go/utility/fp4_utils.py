"""Conversions to and from MXFP4."""

from torch import Tensor

from aiter_go import _ops
from aiter_go._api import e8m0_shuffle
from aiter_go._compat import missing_names, require_even

__all__ = ["dynamic_mxfp4_quant", "e8m0_shuffle", "e8m0_to_f32", "f32_to_mxfp4", "mxfp4_to_f32"]
__getattr__ = missing_names(__name__)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Tensor, Tensor]:
    """Returns fp4x2 codes and e8m0 scales, the latter as from `e8m0_shuffle` if `shuffle` is set."""
    require_even(scaling_mode)
    return _ops.quantize(x, "even", "shuffled" if shuffle else "plain", True)


def f32_to_mxfp4(x: Tensor) -> Tensor:
    """Rounds [..., K] to fp4x2 [..., K/2], without scales."""
    return _ops.round_to_e2m1(x)


def mxfp4_to_f32(x: Tensor) -> Tensor:
    """Decodes [..., K/2] to fp32 [..., K], without scales."""
    return _ops.decode_e2m1(x)


def e8m0_to_f32(scale_e8m0_biased: Tensor) -> Tensor:
    """Decodes each byte b to 2^(b-127), and 255 to NaN."""
    return _ops.decode_e8m0(scale_e8m0_biased)
