"""The quantizers that return their codes as plain bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from aiter_go import _ops
from aiter_go._compat import missing_names, refusal, require_even

__all__ = ["dynamic_mxfp4_quant", "dynamic_nvfp4_quant"]
__getattr__ = missing_names(__name__)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even") -> tuple[Tensor, Tensor]:
    """Quantizes [M, K] to uint8 codes [M, K/2] and uint8 scales [M, ceil(K/32)]."""
    require_even(scaling_mode)
    return _ops.quantize(x, "even", "plain", False)


def dynamic_nvfp4_quant(x: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantizes [M, K] to uint8 codes [M, K/2] and `float8_e4m3fn` scales [M, ceil(K/16)], without a global scale.

    As in aiter, the codes come from each block's scale before that is rounded. `aiter_go.quantize_nvfp4` is closer.
    """
    if global_scale is not None:
        raise refusal("global_scale, which aiter disregards (aiter_go.quantize_nvfp4 takes one)")
    x = _ops.as_tensor("x", x)
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"x has dtype {x.dtype}, expected bfloat16, float16 or float32")
    if x.dim() != 2 or x.shape[1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}, expected [M, K] with K even")
    k = x.shape[1]
    blocks = F.pad(x.detach().float(), (0, -k % 16)).unflatten(1, ((k + 15) // 16, 16))
    largest = blocks.abs().amax(2, keepdim=True)
    scale = torch.where(largest.isfinite(), (largest / 6).clamp(max=448), torch.nan)
    codes = _ops.round_to_e2m1((blocks * (1 / scale)).nan_to_num(0).flatten(1)[:, :k])
    return codes.view(torch.uint8), scale.squeeze(2).to(torch.float8_e4m3fn)
