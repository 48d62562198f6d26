"""Launch parameters for scripts that bring their own Triton GEMM. aiter_go's kernels do not use them."""

from typing import Any

from aiter_go._compat import missing_names

__all__ = ["get_gemm_config"]
__getattr__ = missing_names(__name__)


def get_gemm_config(
    config_name: str,
    M: int,
    N: int | None = None,
    K: int | None = None,
    bounds: tuple[int, ...] | None = None,
    specialized_filename: str | None = None,
    backend: str | None = None,
    B: int | None = None,
) -> tuple[dict[str, Any], bool]:
    """Returns a new dict of safe parameters for M rows, and False: they are not tuned.

    The other arguments choose among aiter's tuning files and are ignored.
    """
    if not isinstance(M, int):
        raise TypeError(f"M is a {type(M).__name__}, expected an int")
    if M < 0:
        raise ValueError(f"M is {M}, expected 0 or more")
    config = {
        # Kernels for the preshuffled layouts tell plain x scales from shuffled ones by this size.
        "BLOCK_SIZE_M": 16 if M < 32 else 32 if M < 64 else 64,
        "BLOCK_SIZE_N": 64,
        "BLOCK_SIZE_K": 256,  # one tile of shuffled scales
        "GROUP_SIZE_M": 1 if M <= 64 else 8,
        "num_warps": 4,
        "num_stages": 2,
        "waves_per_eu": 0,
        "matrix_instr_nonkdim": 16,
        "cache_modifier": None,
        "NUM_KSPLIT": 1,
    }
    return config, False
