"""aiter's names for the ways to round a scale, and for the MX formats."""

from enum import IntEnum

from aiter_go._compat import missing_names

__all__ = ["MX_DEFAULT_ROUND_MODE", "MxDtype", "MxDtypeInt", "MxScaleRoundMode", "MxScaleRoundModeInt"]
__getattr__ = missing_names(__name__)


class MxScaleRoundMode(IntEnum):
    """`aiter_go.quantize` calls these "floor", "rceil", "even" and "ceil"."""

    RoundDown = 0
    RoundUp = 1
    Even = 2
    Ceil = 3


class MxDtype(IntEnum):
    FP4_E2M1 = 0
    FP8_E4M3 = 1
    FP8_E4M3_FNUZ = 2


MxScaleRoundModeInt, MxDtypeInt = MxScaleRoundMode, MxDtype
MX_DEFAULT_ROUND_MODE = MxScaleRoundMode.RoundUp
