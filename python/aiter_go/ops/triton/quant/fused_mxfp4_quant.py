"""MXFP4 quantization behind other steps. `fused_rms_mxfp4_quant` is one launch, and the others are composed."""

import torch
from torch import Tensor

from aiter_go import _composed, _ops, dtypes
from aiter_go._compat import missing_names, require_even, scale_layout

__all__ = [
    "fused_dynamic_mxfp4_quant_moe_sort",
    "fused_flatten_mxfp4_quant",
    "fused_reduce_act_mul_and_mxfp4_quant",
    "fused_reduce_rms_mxfp4_quant",
    "fused_rms_mxfp4_quant",
]
__getattr__ = missing_names(__name__)


def fused_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float = 0.0,
    res1: Tensor | None = None,
    shuffle: bool | None = False,
    scale_shuffle_padding: bool | None = False,
    output_unquantized_inp1: bool = False,
    inargs: str = "auto",
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """Quantizes the fp32 RMS norm of `x1 + res1`, and normalises `x2`.

    Returns uint8 `(codes, scales)`, the unquantized norm, the norm of `x2`, and `x1 + res1`; those not asked for are
    None. `inargs` chooses among AMD kernels and is ignored.
    """
    layout = scale_layout(shuffle, scale_shuffle_padding)
    q, scale, out1, out2, out_res1 = _ops.norm_quantize(
        x1, x1_weight, x1_epsilon, x2, x2_weight, x2_epsilon, res1, layout, bool(output_unquantized_inp1)
    )
    return (q, scale), out1, out2, out_res1


def fused_flatten_mxfp4_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes [M, N1, N2] as [M, N1 * N2], to uint8 codes and scales."""
    x = _ops.as_tensor("x", x)
    if x.dim() != 3:
        raise ValueError(f"x has shape {list(x.shape)}, expected 3 dimensions: [M, N1, N2]")
    return _ops.quantize(x.flatten(1), "even", "plain", False)


def _summed(name: str, x: Tensor) -> Tensor:
    """Adds up the partial results [S, M, N] of a product that split K, in fp32. [M, N] stays as it is."""
    x = _ops.as_tensor(name, x)
    if x.dim() not in (2, 3):
        raise ValueError(f"{name} has shape {list(x.shape)}, expected [M, N] or partial sums [S, M, N]")
    if not x.is_floating_point():
        raise TypeError(f"{name} has dtype {x.dtype}, expected floats")
    return x.sum(0, dtype=torch.float32) if x.dim() == 3 else x


def fused_reduce_act_mul_and_mxfp4_quant(
    x: Tensor,
    activation: str,
    x2: Tensor | None = None,
    scaling_mode: str = "even",
    shuffle: bool = False,
    scale_shuffle_padding: bool = False,
    dtype: torch.dtype | None = torch.bfloat16,
) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
    """`act_mul_and_mxfp4_quant` of `x`, and `x2` in `dtype`. Partial sums [S, M, N] are added up first."""
    require_even(scaling_mode)
    packed = _ops.gated_quantize(_summed("x", x), activation, scale_layout(shuffle, scale_shuffle_padding))
    return packed, None if x2 is None else _composed.deliver(_summed("x2", x2), dtype, "result", None)


def fused_reduce_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float = 0.0,
    x3: Tensor | None = None,
    res1: Tensor | None = None,
    shuffle: bool | None = False,
    scale_shuffle_padding: bool | None = False,
    output_unquantized_inp1: bool = False,
    dtype: torch.dtype | None = None,
    out3: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """`fused_rms_mxfp4_quant`'s results and then `x3`, in `dtype` or that of `x1`.

    `x1`, `x2` and `x3` are first summed over their first axis if they have three.
    """
    dtype = dtype or _ops.as_tensor("x1", x1).dtype

    def prepared(name: str, x: Tensor) -> Tensor:
        """Each result has the dtype of its input, and must be rounded only once."""
        x = _summed(name, x)
        return x if x.dtype == dtype else x.float()

    x2, res1 = (None if x is None else prepared(name, x) for name, x in (("x2", x2), ("res1", res1)))
    packed, *floats = fused_rms_mxfp4_quant(
        prepared("x1", x1),
        x1_weight,
        x1_epsilon,
        x2,
        x2_weight,
        x2_epsilon,
        res1,
        shuffle,
        scale_shuffle_padding,
        output_unquantized_inp1,
    )
    out1, out2, out_res1 = (None if x is None else x.to(dtype) for x in floats)
    return (
        packed,
        out1,
        out2,
        out_res1,
        None if x3 is None else _composed.deliver(_summed("x3", x3), dtype, "out3", out3),
    )


def fused_dynamic_mxfp4_quant_moe_sort(
    x: Tensor,
    sorted_ids: Tensor,
    num_valid_ids: Tensor,
    token_num: int,
    topk: int,
    block_size: int = 32,
    scaling_mode: str = "even",
) -> tuple[Tensor, Tensor]:
    """Quantizes [token_num * topk, K] to fp4x2 codes, and scales as from `moe_mxfp4_sort`."""
    require_even(scaling_mode)
    q, scale = _ops.quantize(x, "even", "plain", True)
    return q, _composed.sort_scales(scale.view(dtypes.u8), sorted_ids, num_valid_ids, token_num, topk)
