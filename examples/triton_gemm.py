"""A script written for aiter that brings its own Triton kernel, and takes the quantizer and launch helpers from aiter.

python -m aiter_go run examples/triton_gemm.py [M N K]

It needs Triton and a GPU.
"""

import sys

import torch
import triton
import triton.language as tl
from aiter.ops.triton.gemm.basic.gemm_afp4wfp4 import gemm_afp4wfp4
from aiter.ops.triton.quant import dynamic_mxfp4_quant
from aiter.ops.triton.utils._triton.pid_preprocessing import pid_grid, remap_xcd
from aiter.ops.triton.utils.gemm_config_utils import get_gemm_config

# The config's other keys are for AMD's compiler, and Triton refuses them on NVIDIA.
LAUNCH_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")


@triton.jit
def load_tile(matrix, rows, row_count, first_col, col_count, COLS: tl.constexpr):
    """Bytes of a contiguous matrix, with zeros beyond its edges."""
    cols = first_col + tl.arange(0, COLS)
    inside = (rows[:, None] < row_count) & (cols[None, :] < col_count)
    return tl.load(matrix + rows[:, None] * col_count + cols[None, :], mask=inside, other=0)


@triton.jit
def mxfp4_kernel(
    x,
    x_scales,
    w,
    w_scales,
    y,
    M,
    N,
    K,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """y [M, N] = x [M, K] @ w [N, K]^T. Each program owns one tile of y."""
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_SIZE_M), tl.cdiv(N, BLOCK_SIZE_N)
    pid = remap_xcd(tl.program_id(0), tiles_m * tiles_n)
    tile_m, tile_n = pid_grid(pid, tiles_m, tiles_n, GROUP_SIZE_M=GROUP_SIZE_M)
    rows = tile_m * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
    cols = tile_n * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)

    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), dtype=tl.float32)
    for k in range(0, K, BLOCK_SIZE_K):
        a = load_tile(x, rows, M, k // 2, K // 2, BLOCK_SIZE_K // 2)
        b = load_tile(w, cols, N, k // 2, K // 2, BLOCK_SIZE_K // 2)
        a_scales = load_tile(x_scales, rows, M, k // 32, tl.cdiv(K, 32), BLOCK_SIZE_K // 32)
        b_scales = load_tile(w_scales, cols, N, k // 32, tl.cdiv(K, 32), BLOCK_SIZE_K // 32)
        total = tl.dot_scaled(a, a_scales, "e2m1", tl.trans(b), b_scales, "e2m1", total)

    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(y + rows[:, None] * N + cols[None, :], total.to(tl.bfloat16), mask=inside)


def mxfp4_matmul(x: torch.Tensor, w: torch.Tensor, x_scales: torch.Tensor, w_scales: torch.Tensor) -> torch.Tensor:
    m, n, k = len(x), len(w), 2 * x.shape[1]
    config, _ = get_gemm_config("GEMM-AFP4WFP4", m, n, k)
    y = torch.empty(m, n, dtype=torch.bfloat16, device=x.device)
    grid = (triton.cdiv(m, config["BLOCK_SIZE_M"]) * triton.cdiv(n, config["BLOCK_SIZE_N"]),)
    operands = (tensor.contiguous() for tensor in (x, x_scales, w, w_scales))
    mxfp4_kernel[grid](*operands, y, m, n, k, **{key: config[key] for key in LAUNCH_KEYS})
    return y


def main(m: int = 32, n: int = 2880, k: int = 512) -> None:
    if not torch.cuda.is_available():
        sys.exit("This example's Triton kernel needs a GPU; mxfp4_gemm.py runs without one.")
    x, x_scales = dynamic_mxfp4_quant(torch.randn(m, k, dtype=torch.bfloat16, device="cuda"))
    w, w_scales = dynamic_mxfp4_quant(torch.randn(n, k, dtype=torch.bfloat16, device="cuda"))
    y = mxfp4_matmul(x, w, x_scales, w_scales)
    torch.testing.assert_close(y, gemm_afp4wfp4(x, w, x_scales, w_scales), rtol=1e-2, atol=1e-2)
    print(f"{m} x {n} x {k}: the Triton kernel agrees with gemm_afp4wfp4")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
