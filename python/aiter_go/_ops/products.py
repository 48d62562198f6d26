"""The matrix products and their gradients. Each operator's body allocates its result: see `registry.operator`."""

import numbers
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from aiter_go._ops.formats import awq_dequantize, dequantize
from aiter_go._ops.registry import operator, operator_into
from aiter_go._torch_private import increment_version

# The values are those of kernels.Flags, which documents them.
QUANTIZE_X, X_SCALE_SHUFFLED, W_SHUFFLED, W_SCALE_SHUFFLED, W_GROUPED, ACCUMULATE, NVFP4 = (1 << i for i in range(7))


def times_weights(
    grad: Tensor,
    x_dtype: torch.dtype,
    q: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None,
    flags: int,
) -> Tensor:
    """`grad @ W`, the gradient of a product's x, straight through any quantizer. W is decoded only for this."""
    # bf16 holds every FP4 weight exactly, and fp16 does not.
    dtype = x_dtype if zeros is not None or x_dtype == torch.bfloat16 else torch.float32
    if zeros is not None:
        w = awq_dequantize(q, scale.detach(), zeros).T.to(dtype)
    else:
        w = dequantize(q.detach(), scale.detach(), None, flags, dtype)
    if global_scale is not None and global_scale.numel() != 1:  # one for each row
        grad, global_scale = grad * global_scale, None
    gradient = grad.to(dtype) @ w
    return gradient if global_scale is None else gradient * global_scale.reshape(())


def _x_gradient(grad: Tensor, args: SimpleNamespace) -> Tensor:
    if args.x_scale is not None:
        raise RuntimeError("packed activations have no gradient: detach them, or set requires_grad=False")
    w, dtype = args.w, grad.dtype if grad.dtype == args.x.dtype else torch.float32
    if args.flags & W_GROUPED:
        w = w.detach().view(torch.uint8).reshape(w.shape[0] * 16, w.shape[1] // 16)
    gradient = times_weights(grad, dtype, w, args.w_scale, None, args.global_scale, args.flags & ~W_GROUPED)
    return gradient if args.alpha == 1 else gradient * args.alpha


def bias_gradient(grad: Tensor, args: SimpleNamespace) -> Tensor:
    grad = grad.float() * getattr(args, "beta", 1.0)
    if grad.dim() != len(args.bias.shape):
        grad = torch.atleast_2d(grad).flatten(0, -2)
    return grad.sum_to_size(args.bias.shape)


def _allocate_gemm(
    names: str,
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    global_scale: Tensor | None,
    flags: int,
    alpha: float,
    beta: float,
    precision: str,
    dtype: torch.dtype | None,
) -> Tensor:
    shape = [*x.shape]
    shape[-1] = w.shape[0] * 16 if flags & W_GROUPED else w.shape[0]
    return x.new_empty(*shape) if dtype is None or dtype is x.dtype else x.new_empty(*shape, dtype=dtype)


_gemm = operator({"x": _x_gradient, "bias": bias_gradient})(_allocate_gemm)
_gemm_out = operator_into(_allocate_gemm)


def _awq_x_gradient(grad: Tensor, args: SimpleNamespace) -> Tensor:
    return times_weights(grad, grad.dtype, args.qweight, args.scales, args.qzeros, None, 0)


@operator({"x": _awq_x_gradient, "bias": bias_gradient})
def awq_gemm(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, bias: Tensor | None) -> Tensor:
    *leading, _ = x.shape
    return x.new_empty(*leading, 8 * qweight.shape[1])


def _allocate_nvfp4_gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor) -> Tensor:
    m, _, batches = a.shape
    return a.new_empty(m, 1, batches, dtype=torch.float16)


_nvfp4_gemv = operator({})(_allocate_nvfp4_gemv)
_nvfp4_gemv_out = operator_into(_allocate_nvfp4_gemv)


def _batched_x_gradient(grad: Tensor, args: SimpleNamespace) -> Tensor:
    if args.x_scale is not None:
        raise RuntimeError("packed activations have no gradient: detach them, or set requires_grad=False")
    dtype = grad.dtype if grad.dtype == args.x.dtype else torch.float32
    return times_weights(grad.transpose(0, 1) if args.rows_first else grad, dtype, args.w, args.w_scale, None, None, 0)


def _allocate_batched_gemm(
    names: str,
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    flags: int,
    rows_first: bool,
    dtype: torch.dtype,
) -> Tensor:
    batches, m, _ = x.shape
    return x.new_empty(*((m, batches) if rows_first else (batches, m)), w.shape[1], dtype=dtype)


_batched_gemm = operator({"x": _batched_x_gradient})(_allocate_batched_gemm)
_batched_gemm_out = operator_into(_allocate_batched_gemm)


def _allocate_fp8_gemm(
    names: str, x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(x.shape[0], w.shape[0], dtype=dtype)


_fp8_gemm = operator({})(_allocate_fp8_gemm)
_fp8_gemm_out = operator_into(_allocate_fp8_gemm)


def _e8m0_as_bytes(scale: Any) -> Any:
    """Inductor 2.10 fails on an operator that takes an E8M0 tensor and writes to an argument."""
    return scale.view(torch.uint8) if isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu else scale


def _written(out: Tensor) -> Tensor:
    """Lets autograd notice that a tensor it has saved was overwritten."""
    if not is_dynamo_compiling():
        increment_version((out,))
    return out


def gemm(
    names: str,
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    *,
    flags: int = 0,
    dtype: torch.dtype | None = torch.bfloat16,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    global_scale: Tensor | float | None = None,
    precision: str = "exact",
) -> Tensor:
    """`alpha * global_scale * x @ w.T + beta * bias` with FP4 weights: see kernels.Product.

    `names` is what the caller calls x, x_scale, w, w_scale and out, with "-" for an x_scale that it does not take.
    A `dtype` of None is that of x.
    """
    if bias is not None and isinstance(beta, (float, int)) and beta == 0:
        bias = None
    if global_scale is not None and not isinstance(global_scale, Tensor) and isinstance(global_scale, numbers.Real):
        alpha, global_scale = alpha * float(global_scale), None
    if out is None:
        return _gemm(names, x, x_scale, w, w_scale, bias, global_scale, flags, alpha, beta, precision, dtype)
    if torch.compiler.is_compiling():
        x_scale, w_scale = _e8m0_as_bytes(x_scale), _e8m0_as_bytes(w_scale)
    _gemm_out(names, x, x_scale, w, w_scale, bias, global_scale, flags, alpha, beta, precision, out)
    return _written(out)


def nvfp4_gemv(a: Tensor, b: Tensor, sfa: Tensor, sfb: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return _nvfp4_gemv(a, b, sfa, sfb)
    _nvfp4_gemv_out(a, b, sfa, sfb, out)
    return _written(out)


def batched_gemm(
    names: str,
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    flags: int,
    rows_first: bool,
    dtype: torch.dtype,
    out: Tensor | None,
) -> Tensor:
    """`x[b] @ w[b].T` in MXFP4: see kernels.BatchedProduct. `names` is as for `gemm`."""
    if out is None:
        return _batched_gemm(names, x, x_scale, w, w_scale, flags, rows_first, dtype)
    if torch.compiler.is_compiling():
        x_scale, w_scale = _e8m0_as_bytes(x_scale), _e8m0_as_bytes(w_scale)
    _batched_gemm_out(names, x, x_scale, w, w_scale, flags, rows_first, out)
    return _written(out)


def fp8_gemm(
    names: str, x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, dtype: torch.dtype, y: Tensor | None
) -> Tensor:
    """`x_scales * x @ w.T` with E4M3 activations: see kernels.FP8Product."""
    if y is None:
        return _fp8_gemm(names, x, x_scales, w, w_scales, dtype)
    if torch.compiler.is_compiling():
        w_scales = _e8m0_as_bytes(w_scales)
    _fp8_gemm_out(names, x, x_scales, w, w_scales, y)
    return _written(y)
