"""Conversions to and from MXFP4."""

from torch import Tensor

from aiter_go import _composed, _ops
from aiter_go._api import e8m0_shuffle
from aiter_go._compat import missing_names, require_even

__all__ = ["dynamic_mxfp4_quant", "e8m0_shuffle", "e8m0_to_f32", "f32_to_mxfp4", "moe_mxfp4_sort", "mxfp4_to_f32"]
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


def moe_mxfp4_sort(
    blockscale_e8m0: Tensor, sorted_ids: Tensor, num_valid_ids: Tensor, token_num: int, block_size: int = 32
) -> Tensor:
    """Gathers the scales of tokens [M, C] or of slots [M, T, C] in `moe_sorting`'s order, and shuffles them."""
    scale = _composed.scale_bytes("blockscale_e8m0", blockscale_e8m0)
    scale, topk = (scale.flatten(0, 1), scale.shape[1]) if scale.dim() == 3 else (scale, 1)
    return _composed.sort_scales(scale, sorted_ids, num_valid_ids, token_num, topk)
