"""Prints how far precision="fp8" and the exact product are from float64, on three kinds of data. Needs Hopper."""

import torch

import aiter_go

M, N, K = 1024, 4096, 8192


def normal(rows: int) -> torch.Tensor:
    return torch.randn(rows, K, device="cuda")


KINDS = {
    "normal": normal,
    "heavy-tailed": lambda rows: normal(rows) * (2 * normal(rows)).exp(),
    "all positive": lambda rows: normal(rows).abs(),
}

torch.manual_seed(0)
for kind, draw in KINDS.items():
    (x, x_scale), (w, w_scale) = aiter_go.quantize(draw(M)), aiter_go.quantize(draw(N))
    exact = aiter_go.dequantize(x, x_scale).double() @ aiter_go.dequantize(w, w_scale).double().T
    scales = aiter_go.e8m0_shuffle(x_scale), aiter_go.e8m0_shuffle(w_scale)
    for precision in ("exact", "fp8"):
        y = aiter_go.gemm_a4w4(x, w, *scales, dtype=torch.float32, bpreshuffle=False, precision=precision).double()
        error = (y - exact).norm() / exact.norm()
        outside = 1 - torch.isclose(y, exact, rtol=1e-2, atol=1e-2).double().mean()
        print(f"{kind:13} {precision:6} relative error {error:.1e}, outside rtol = atol = 1e-2: {outside:.3%}")
