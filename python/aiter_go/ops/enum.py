"""aiter's enumerations."""

from enum import IntEnum

from aiter_go._compat import missing_names

__all__ = ["ActivationType", "QuantType"]
__getattr__ = missing_names(__name__)


class ActivationType(IntEnum):
    """What `fused_moe` applies to gate and up. Gelu is the one with erf, and Swiglu gpt-oss's."""

    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class QuantType(IntEnum):
    """Which elements share a scale. MXFP4 is `per_1x32`."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7
