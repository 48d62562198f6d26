"""The layouts that aiter's GEMMs read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aiter_go._api import shuffle_scales, shuffle_weight
from aiter_go._compat import missing_names
from aiter_go._ops import as_tensor, e8m0_shuffle

__all__ = [
    "moe_shuffle_scale",
    "moe_shuffle_weight",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
]
__getattr__ = missing_names(__name__)


def shuffle_scale(
    src: Tensor | None, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """`e8m0_shuffle`. With `is_guinterleave`, only the columns are padded, with the scale 1.

    `gate_up` then first reorders the rows of each of `experts_cnt` experts into runs of 16 gate and 16 up rows.
    """
    if not is_guinterleave or src is None or getattr(src, "dtype", None) == torch.float32:
        return shuffle_scales("src", src)
    src = as_tensor("src", src)
    if src.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise TypeError(f"src has dtype {src.dtype}, expected uint8 or float8_e8m0fnu")
    if src.dim() != 2 or experts_cnt is None or experts_cnt < 1 or len(src) % (32 * experts_cnt):
        raise ValueError(
            f"src has shape {list(src.shape)} and experts_cnt is {experts_cnt}, "
            "expected [E * N, blocks] with N a multiple of 32, and E"
        )
    plain = src.view(torch.uint8)
    if gate_up:
        plain = plain.unflatten(0, (experts_cnt, 2, -1, 16)).transpose(1, 2).flatten(0, 3)
    padded = F.pad(plain, (0, -src.shape[1] % 8), value=127)
    return e8m0_shuffle("src", padded)[: len(src)].view(src.dtype)


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    """Shuffles experts [E, N, K/2]; with `gate_up`, for `fused_moe`'s `gate_mode="interleave"`."""
    return shuffle_weight(as_tensor("src", src), (NLane, 16), is_guinterleave=True, gate_up=gate_up)


def shuffle_scale_a16w4(src: Tensor | None, experts_cnt: int, gate_up: bool) -> Tensor | None:
    """Shuffles the scales [E * N, K/32] that go with `shuffle_weight_a16w4`."""
    return shuffle_scale(src, experts_cnt, is_guinterleave=True, gate_up=gate_up)


def moe_shuffle_weight(
    src: Tensor,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    layout: tuple[int, int] = (16, 16),
) -> Tensor:
    """`shuffle_weight`, as on a gfx950."""
    return shuffle_weight(as_tensor("src", src), layout, is_guinterleave=is_guinterleave, gate_up=gate_up)


moe_shuffle_scale = shuffle_scale
