"""How `fused_moe` finds gate and up rows."""

from enum import Enum

from aiter_go._compat import missing_names

__all__ = ["GateMode"]
__getattr__ = missing_names(__name__)


class GateMode(str, Enum):
    """SEPARATED has all gate rows first, and INTERLEAVE runs of 16 gate and 16 up rows. The others are refused."""

    SEPARATED = "separated"
    MOCK_GATE_ONLY = "mock_gate_only"
    GATE_ONLY = "gate_only"
    INTERLEAVE = "interleave"
