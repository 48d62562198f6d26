"""Program ids for scripts that bring their own Triton GEMM. This is the only module that imports Triton."""

import triton
import triton.language as tl

from aiter_go._compat import missing_names

__all__ = ["pid_grid", "remap_xcd"]
__getattr__ = missing_names(__name__)


@triton.jit
def pid_grid(pid: int, num_pid_m: int, num_pid_n: int, GROUP_SIZE_M: tl.constexpr = 1) -> tuple[int, int]:
    """Returns the row and column of a program's tile. Ids run down the columns of each group of rows in turn."""
    tiles_per_group = GROUP_SIZE_M * num_pid_n
    top = pid // tiles_per_group * GROUP_SIZE_M
    height = min(num_pid_m - top, GROUP_SIZE_M)
    place = pid % tiles_per_group
    return top + place % height, place // height


@triton.jit
def remap_xcd(pid: int, GRID_MN: int, NUM_XCDS: tl.constexpr = 8) -> int:
    """Returns `pid`. aiter permutes the ids to suit AMD's chiplets, which NVIDIA's cards do not have."""
    return pid
