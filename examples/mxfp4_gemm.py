"""A script written for aiter: quantize two matrices to MXFP4, shuffle them and multiply.

python -m aiter_go run examples/mxfp4_gemm.py [M N K]
"""

import sys

import aiter
import torch
from aiter import dtypes
from aiter.ops.shuffle import shuffle_weight
from aiter.ops.triton.quant import dynamic_mxfp4_quant
from aiter.utility.fp4_utils import e8m0_shuffle


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = dynamic_mxfp4_quant(x)
    return codes.view(dtypes.fp4x2), e8m0_shuffle(scales).view(dtypes.fp8_e8m0)


def mxfp4_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a [M, K] times b [N, K] transposed. A real program prepares b once."""
    a_codes, a_scales = quantize(a)
    b_codes, b_scales = quantize(b)
    b_codes = shuffle_weight(b_codes, layout=(16, 16))
    return aiter.gemm_a4w4(a_codes, b_codes, a_scales, b_scales, dtype=dtypes.bf16, bpreshuffle=True)


def main(m: int = 32, n: int = 2880, k: int = 512) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a = torch.randn(m, k, dtype=dtypes.bf16, device=device)
    b = torch.randn(n, k, dtype=dtypes.bf16, device=device)
    y = mxfp4_matmul(a, b)
    unquantized = a.float() @ b.float().T
    error = (y - unquantized).norm() / unquantized.norm()
    print(f"{m} x {n} x {k} on {device}: rounding both operands to 4 bits changed the result by {error:.1%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
