"""Judges the benchmark's results in float64 with plain torch, on a sample of rows and columns."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SAMPLE = 96


class Verdict(NamedTuple):
    correct: bool
    error: float  # the norm of the difference from float64, over the norm of the float64 result


def sample(count: int, device: torch.device) -> Tensor:
    """Up to SAMPLE indices below count, the first and last among them."""
    inner = torch.randperm(max(count - 2, 0), generator=torch.Generator().manual_seed(count))[: SAMPLE - 2] + 1
    return torch.cat([torch.tensor([0, count - 1]), inner]).unique().to(device)


def round_to_mxfp4(x: Tensor, rounding: str = "even") -> Tensor:
    """The values that finite x has after "even" or "rceil" quantization."""
    blocks = F.pad(x.double(), (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    fraction, exponent = blocks.abs().amax(-1, keepdim=True).frexp()  # the fraction is from 1/2 to 1
    raised = fraction >= 0.875 if rounding == "even" else fraction > 0.75
    scale = _power_of_two((exponent - 3 + raised).clamp(min=-127))
    scaled = blocks / scale
    step = _power_of_two((scaled.abs() >= 2).int() + (scaled.abs() >= 4).int() - 1)
    return (((scaled / step).round() * step).clamp(-6, 6) * scale).flatten(-2)[..., : x.shape[-1]]


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent.long() + 1023) << 52).view(torch.float64)  # CUDA's pow is not exact


def decode_fp4(q: Tensor, scale: Tensor, rows: Tensor) -> Tensor:
    """Those rows of plain MXFP4 or, if the scales are E4M3, NVFP4."""
    q, scale_bytes = q.view(torch.uint8)[rows], scale.view(torch.uint8)[rows]
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=q.device)
    values = torch.cat([magnitudes, -magnitudes])[torch.stack([q & 15, q >> 4], -1).flatten(-2).long()]
    if scale.dtype == torch.float8_e4m3fn:
        factors = scale_bytes.view(scale.dtype).float().double().repeat_interleave(16, -1)
    else:
        factors = _power_of_two(scale_bytes.long() - 127).repeat_interleave(32, -1)
    return values * factors[..., : values.shape[-1]]


def decode_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor, columns: Tensor) -> Tensor:
    """Those columns of the matrix, as [columns, K]."""
    shifts = columns % 8 // 2 * 4 + columns % 2 * 16
    codes, zeros = ((words[:, columns // 8].long() >> shifts) & 15 for words in (qweight, qzeros))
    group = torch.arange(len(qweight), device=qweight.device) // (len(qweight) // len(scales))
    return ((codes - zeros[group]).float() * scales[:, columns][group].float()).to(scales.dtype).double().T


def judge_product(y: Tensor, x: Tensor, w: Tensor, precision: str = "exact", rounds_x: bool = False) -> Verdict:
    """Every element of y is x @ w.T within the promised bound. FP8 promises none, and gets one that suits its sums."""
    want, info = x @ w.T, torch.finfo(y.dtype)
    summing = 2.0**-11 if precision == "fp8" else x.shape[-1] * 2.0**-27
    bound = info.eps / 2 * want.abs().clamp(min=info.smallest_normal) + summing * (x.abs() @ w.abs().T)
    if rounds_x:  # to E4M3: about nine standard deviations
        bound += (x.square() @ w.square().T).sqrt() / 4
    if precision == "int8" and not y.is_cuda:  # the same for steps of 1/127 of a block's largest
        largest = F.max_pool1d(x.abs(), 32, ceil_mode=True).repeat_interleave(32, -1)[:, : x.shape[-1]]
        bound += (largest.square() @ w.square().T).sqrt() / 48
    return Verdict(bool(((y.double() - want).abs() <= bound).all()), _relative_error(y, want))


def judge_experts(y: Tensor, terms: Tensor, quantized: bool) -> Verdict:
    """y [M, H] is the sum of terms [M, T, H], each rounded, and each made from rounded values of the first product.

    Where those values are `quantized`, one that lies on a boundary moves a whole step, so only rows can be bounded.
    """
    want = terms.sum(1)
    difference, typical = y.double() - want, want.square().mean(-1, keepdim=True).sqrt()
    if quantized:
        within = difference.square().mean(-1, keepdim=True).sqrt() <= 0.05 * typical
    else:
        within = difference.abs() <= torch.finfo(y.dtype).eps * (terms.abs().sum(1) + 2 * typical)
    return Verdict(bool(within.all()), _relative_error(y, want))


def judge_equal(got: Tensor, want: Tensor, may_differ: float = 0.0) -> Verdict:
    """At most the share `may_differ` of the elements differs."""
    return Verdict(float((got.double() != want).double().mean()) <= may_differ, _relative_error(got, want))


def _relative_error(got: Tensor, want: Tensor) -> float:
    return float((got.double() - want).norm() / want.norm().clamp(min=1e-300))
