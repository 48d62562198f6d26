"""The public functions: names, defaults and documentation. docs/api.md has the formats and layouts."""

import functools
import math
import numbers
import warnings
from typing import Any, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from aiter_go import _native, _ops
from aiter_go._compat import refusal
from aiter_go._experts import Activation, as_activation

_BOTH_SHUFFLED = _ops.W_SHUFFLED | _ops.W_SCALE_SHUFFLED
_A4W4_PLAIN = _ops.X_SCALE_SHUFFLED | _ops.W_SCALE_SHUFFLED
_A4W4_SHUFFLED = _A4W4_PLAIN | _ops.W_SHUFFLED
_QUANTIZED_RESULTS = (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def quantize(x: Tensor, *, shuffle: bool = False, rounding: str = "even") -> tuple[Tensor, Tensor]:
    """Rounds `x` [..., K] (bf16, fp16 or fp32; K even) to MXFP4.

    Returns codes [..., K/2] as `float4_e2m1fn_x2` and scales [..., ceil(K/32)] as `float8_e8m0fnu`. With `shuffle`,
    the scales are as from `e8m0_shuffle`, with all leading axes counted as rows. `rounding` picks each block's scale:
    "floor", "rceil", "even" or "ceil". A block that holds a NaN or an infinity gets the NaN scale.
    """
    return _ops.quantize(x, rounding, "shuffled" if shuffle else "plain", True)


def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Decodes codes [..., K/2] and their scales [..., ceil(K/32)], both plain, to [..., K]."""
    return _ops.dequantize(q, scale, None, 0, dtype)


def _global_scale(value: Any, like: Tensor) -> Any:
    """Puts a number on the device without a copy from the host, which a CUDA graph could not capture."""
    if isinstance(value, numbers.Real):
        return like.new_full((), float(value), dtype=torch.float32)
    return value


def _tensor(name: str, value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else _ops.as_tensor(name, value)


def quantize_nvfp4(x: Tensor, *, global_scale: Tensor | float | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds `x` [..., K] (K a multiple of 16) to NVFP4 by ModelOpt's recipe.

    Returns codes [..., K/2], `float8_e4m3fn` scales [..., K/16] and the fp32 global scale, of no dimensions. That is
    `global_scale` (a positive float or a one-element fp32 tensor) if given, and `max|x| / 2688` if not.
    """
    x = _tensor("x", x)
    if isinstance(global_scale, numbers.Real) and not 2.0**-149 <= float(global_scale) < 2.0**128 - 2.0**104:
        raise ValueError(f"global_scale is {global_scale}, expected a positive number within the range of float32")
    given = None if global_scale is None else _tensor("global_scale", _global_scale(global_scale, x))
    q, scale, found = _ops.quantize_nvfp4(x, given)
    return q, scale, found if given is None else given.detach().reshape(())


def dequantize_nvfp4(
    q: Tensor, scale: Tensor, global_scale: Tensor | float | None = None, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Decodes codes [..., K/2] and `float8_e4m3fn` scales [..., K/16], times `global_scale`, to [..., K]."""
    q = _tensor("q", q)
    return _ops.dequantize(q, scale, _global_scale(global_scale, q), _ops.NVFP4, dtype)


def quantize_awq(weight: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds `weight` [N, K] to nearest into AWQ's layout, without AWQ's search for channel scales.

    Returns `qweight` int32 [K, N/8], `scales` [K/G, N] and `qzeros` int32 [K/G, N/8], for G = `group_size`, a divisor
    of K. The scales have the dtype of `weight`, or fp16 if that is fp32, whose values must then fit fp16.
    """
    packed = _ops.quantize_awq(weight, group_size)
    if isinstance(weight, Tensor) and weight.dtype == torch.float32 and _is_readable(packed[1]):
        spoilt = packed[1].isnan().T
        if spoilt.any() and weight.detach().unflatten(1, (-1, group_size))[spoilt].isfinite().all(-1).any():
            raise ValueError("weight is fp32, so it gets fp16 scales, but has values beyond 65504: pass it as bfloat16")
    return packed


def _is_readable(result: Tensor) -> bool:
    """Whether Python may look at its values, which it may not while a graph is traced or captured."""
    if is_dynamo_compiling() or type(result) is not Tensor or result.is_meta or _native.is_tracing():
        return False
    return not (result.is_cuda and torch.cuda.is_current_stream_capturing())


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """Returns `(q - z) * scale` as [K, N] in the dtype of `scales`, bit for bit as SGLang does."""
    return _ops.awq_dequantize(qweight, scales, qzeros)


@overload
def e8m0_shuffle(scale: Tensor) -> Tensor: ...
@overload
def e8m0_shuffle(scale: None) -> None: ...
def e8m0_shuffle(scale: Tensor | None) -> Tensor | None:
    """Lays scales [R, C] out as the GEMMs read them: [ceil256(R), ceil8(C)], padded with zeros.

    As in aiter, None and fp32 tensors pass through unchanged.
    """
    return shuffle_scales("scale", scale)


def shuffle_scales(name: str, scale: Tensor | None) -> Tensor | None:
    """`e8m0_shuffle`, for a caller that has its own name for the argument."""
    if scale is None:
        return None
    scale = _tensor(name, scale)
    return scale if scale.dtype == torch.float32 else _ops.e8m0_shuffle(name, scale)


def e8m0_unshuffle(scale: Tensor, rows: int, cols: int) -> Tensor:
    """Undoes `e8m0_shuffle` for plain scales [rows, cols]. `scale` may have any shape that is large enough."""
    return _ops.e8m0_unshuffle(scale, rows, cols)


def _group_rows(layout: Any) -> int:
    """The second number makes no difference to aiter's result either."""
    if not isinstance(layout, (tuple, list)) or len(layout) != 2:
        raise TypeError(f"layout is {layout!r}, expected a pair of ints such as (16, 16)")
    return layout[0]


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int = 0,
) -> Tensor:
    """Interleaves the 16-byte pieces of every `layout[0]` rows of `x` [..., N, C], keeping its shape and dtype.

    The GEMMs read the default layout. `is_guinterleave` with `gate_up` first reorders halves of gate and up rows into
    alternating runs of `layout[0]`. The other options are aiter's, for formats that aiter_go lacks.
    """
    if use_int4 or pad_k_to:
        raise refusal("use_int4=True" if use_int4 else "pad_k_to")
    rows = _group_rows(layout)
    if is_guinterleave and layout[1] * (x := _tensor("x", x)).element_size() != 16:
        raise refusal(f"is_guinterleave=True with pieces of {layout[1]} elements of {x.dtype}, only of 16 bytes")
    if is_guinterleave and gate_up:
        if x.dim() < 2 or rows < 1 or x.shape[-2] % (2 * rows):
            raise ValueError(f"x has shape {list(x.shape)}, expected gate and up rows in whole runs of {rows}")
        shuffled = _ops.shuffle_weight(x.unflatten(-2, (2, -1, rows)).transpose(-4, -3), rows, False).view(x.shape)
    else:
        shuffled = _ops.shuffle_weight(x, rows, False)
    shuffled.is_shuffled = True
    return shuffled


def unshuffle_weight(x: Tensor, layout: tuple[int, int] = (16, 16)) -> Tensor:
    """Undoes `shuffle_weight`."""
    return _ops.shuffle_weight(x, _group_rows(layout), True)


@functools.cache
def _warn_of_ignored_bias() -> None:
    warnings.warn("gemm_a4w4 ignores bias while beta is 0: pass beta=1.0 to add it", stacklevel=3)


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
    *,
    out: Tensor | None = None,
    precision: str = "exact",
) -> Tensor:
    """Returns `alpha * A @ B.T + beta * bias` as [..., N], for MXFP4 `A` [..., K/2] and `B` [N, K/2].

    Both scale tensors are as from `e8m0_shuffle`, and `B` as from `shuffle_weight` unless `bpreshuffle` is False.
    `bias` is [N], [1, N] or [M, N], and is not looked at while `beta` is 0. `out` is written with its own dtype and
    strides, and returned; it may have more than M rows. `precision="fp8"` permits a faster, looser product.
    """
    if apreshuffle:
        raise refusal("apreshuffle=True")
    if global_A_scale is not None or global_B_scale is not None:
        raise refusal("global_A_scale or global_B_scale")
    if dtype is not torch.bfloat16 and isinstance(dtype, torch.dtype) and dtype in _QUANTIZED_RESULTS:
        raise refusal(f"a result of dtype={dtype}")
    if beta is None:
        beta = 0.0
    if bias is not None and not is_dynamo_compiling() and _meant_to_be_added(bias, beta):
        _warn_of_ignored_bias()
    flags = _A4W4_SHUFFLED if bpreshuffle or bpreshuffle is None else _A4W4_PLAIN
    alpha = 1.0 if alpha is None else alpha
    return _ops.gemm(
        "A A_scale B B_scale out",
        A,
        A_scale,
        B,
        B_scale,
        flags=flags,
        dtype=dtype,
        out=out,
        bias=bias,
        alpha=alpha,
        beta=beta,
        precision=precision,
    )


def _meant_to_be_added(bias: Any, beta: Any) -> bool:
    """Some callers pass uninitialised memory as `bias`, but not as one row of fp32."""
    ignored = isinstance(beta, (float, int)) and beta == 0
    return ignored and isinstance(bias, Tensor) and bias.dtype == torch.float32 and math.prod(bias.shape[:-1]) == 1


def weight_only_gemm(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    *,
    shuffled: bool = False,
    global_scale: Tensor | float | None = None,
    bias: Tensor | None = None,
    activation: Activation | str | None = None,
    precision: str = "exact",
) -> Tensor:
    """Returns `x @ W.T + bias` as [..., N] in the dtype of `x` [..., K], which is not quantized.

    W is the FP4 codes `q` [N, K/2] times `scale` and `global_scale`. E8M0 or uint8 scales mean MXFP4, and
    `float8_e4m3fn` ones NVFP4. With `shuffled`, `q` is as from `shuffle_weight`, and MXFP4 scales as from
    `e8m0_shuffle`. `global_scale` is one number, or fp32 [N] for joined layers. `activation` is applied before the
    result is rounded; a gated one takes joined gate and up weights, and halves N.

    `precision="int8"` lets a CPU round `x` to 8 bits by block, which is faster. "fp8" is its like for a GPU.
    """
    flags = _BOTH_SHUFFLED if shuffled else 0
    if activation is not None:
        factor = 1.0
        if not isinstance(global_scale, Tensor) and isinstance(global_scale, numbers.Real):
            factor, global_scale = float(global_scale), None
        gate = as_activation(activation)
        return _ops.gated_gemm("x q scale -", x, q, scale, None, global_scale, bias, flags, factor, *gate, precision)
    return _ops.gemm(
        "x - q scale out",
        x,
        None,
        q,
        scale,
        flags=flags,
        dtype=None,
        bias=bias,
        beta=1.0,
        global_scale=global_scale,
        precision=precision,
    )


def awq_gemm(
    x: Tensor,
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Activation | str | None = None,
    precision: str = "exact",
) -> Tensor:
    """Returns `x @ awq_dequantize(qweight, scales, qzeros) + bias` without storing the matrix.

    `x` [..., K] and the result have the dtype of `scales`, or are bf16: each weight is then rounded once, to bf16.
    `activation` and `precision` are as for `weight_only_gemm`.
    """
    if activation is not None or precision != "exact":
        weights, gate = (qweight, scales, qzeros, None, bias), as_activation(activation)
        return _ops.gated_gemm("x qweight scales qzeros", x, *weights, 0, 1.0, *gate, precision)
    return _ops.awq_gemm(x, qweight, scales, qzeros, bias)


def nvfp4_gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, out: Tensor | None = None) -> Tensor:
    """For each of L batches, multiplies the NVFP4 matrix `a` [M, K/2, L] by row 0 of `b` [R, K/2, L].

    `sfa` [M, K/16, L] and `sfb` [R, K/16, L] are their `float8_e4m3fn` scales. The result [M, 1, L] is fp16, or is
    written into `out` with its dtype and strides. No tensor is copied, whatever its strides.
    """
    return _ops.nvfp4_gemv(a, b, sfa, sfb, out)
