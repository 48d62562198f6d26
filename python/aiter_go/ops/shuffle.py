"""The layouts that aiter's GEMMs read."""

from torch import Tensor

from aiter_go._api import shuffle_scales, shuffle_weight
from aiter_go._compat import missing_names, refusal

__all__ = ["shuffle_scale", "shuffle_weight"]
__getattr__ = missing_names(__name__)


def shuffle_scale(
    src: Tensor | None, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor | None:
    """`e8m0_shuffle`. As in aiter, `experts_cnt` and `gate_up` matter only to `is_guinterleave`, which is refused."""
    if is_guinterleave:
        raise refusal("is_guinterleave=True")
    return shuffle_scales("src", src)
