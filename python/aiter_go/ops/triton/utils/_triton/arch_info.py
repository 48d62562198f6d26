"""What a gfx950 can do."""

from aiter_go._compat import ARCH, missing_names

__all__ = [
    "get_arch",
    "is_fp4_avail",
    "is_fp8_avail",
    "is_gluon_avail",
    "is_mx_scale_preshuffling_avail",
    "is_tdm_avail",
]
__getattr__ = missing_names(__name__)


def get_arch() -> str:
    return ARCH


def is_fp4_avail() -> bool:
    return True


is_fp8_avail = is_gluon_avail = is_mx_scale_preshuffling_avail = is_fp4_avail


def is_tdm_avail() -> bool:
    return False
