"""aiter's mixture of experts for MXFP4 weights, and what its callers use beside it."""

from typing import Any

import torch
from torch import Tensor

from aiter_go import _ops, dtypes
from aiter_go._compat import missing_names, refusal
from aiter_go._composed import SLOT_SHIFT
from aiter_go._experts import Activation
from aiter_go._ops.gated import in_pairs
from aiter_go._ops.stacks import local_ids
from aiter_go.ops.enum import ActivationType, QuantType
from aiter_go.ops.flydsl.moe_common import GateMode
from aiter_go.ops.moe_op import topk_softmax

__all__ = ["fused_moe", "fused_topk", "moe_sorting"]
__getattr__ = missing_names(__name__)

_FUNCTIONS = {ActivationType.Silu: "silu", ActivationType.Gelu: "gelu", ActivationType.Swiglu: "clamped_swiglu"}
_PAIRINGS = {"separated": "halves", "interleave": "runs16"}
_W1, _W2, _ROUTING = (
    "w1 w1_scale - - bias1",
    "w2 w2_scale - - bias2",
    "topk_ids topk_weight - expert_mask num_local_tokens",
)


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str | None = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: Any = None,
) -> Tensor:
    """Runs experts `w1` [E, 2I, H/2] and `w2` [E, H, I/2] on `hidden_states` [M, H]: see `aiter_go.fused_experts`.

    The scales are always shuffled, and the codes if either tensor has a true attribute `is_shuffled`. Activations are
    rounded to MXFP4 for Silu and Gelu with `gate_mode="separated"`, and stay floats otherwise.
    """
    if quant_type != QuantType.per_1x32:
        raise refusal(f"quant_type={quant_type!r}, only QuantType.per_1x32")
    shared = shared_w1, shared_w2, shared_w1_scale, shared_w2_scale
    if any(tensor is not None for tensor in shared) or shared_expert_id != -1:
        raise refusal("shared_w1 and its kin: give a shared expert a place in w1 and w2, and a slot of weight 1")
    if stage2_scatter is not None:
        raise refusal("stage2_scatter")
    pairing = _PAIRINGS.get(gate_mode.value if isinstance(gate_mode, GateMode) else gate_mode or "separated")
    if pairing is None:
        raise refusal(f"gate_mode={gate_mode!r}, only 'separated' and 'interleave'")
    if activation not in _FUNCTIONS and activation != ActivationType.Situv2:
        raise refusal(f"activation={activation!r}")
    if dtype not in (None, dtypes.bf16, dtypes.fp16, dtypes.fp32):
        raise TypeError(f"dtype is {dtype!r}, expected torch.bfloat16, torch.float16, torch.float32 or None")

    x = _floats(hidden_states, a1_scale)
    if isinstance(w1_scale, Tensor) and w1_scale.dtype == torch.float8_e4m3fn:
        raise TypeError("w1_scale has dtype float8_e4m3fn, expected uint8 or float8_e8m0fnu")
    if pairing == "runs16" and isinstance(bias1, Tensor) and bias1.dim() == 2 and bias1.shape[1] % 32 == 0:
        bias1 = bias1.unflatten(1, (2, -1, 16)).transpose(1, 2).flatten(1)  # it comes with the gate first
    up, down = (w1, w1_scale, None, None, bias1), (w2, w2_scale, None, None, bias2)
    shuffled = getattr(w1, "is_shuffled", False) or getattr(w2, "is_shuffled", False)
    flags = _ops.W_SCALE_SHUFFLED | (_ops.W_SHUFFLED if shuffled else 0)
    routing = topk_ids, topk_weight, None, expert_mask, num_local_tokens
    if activation == ActivationType.Situv2:
        y = _situv2_layer(x, up, down, routing, flags, pairing, bool(doweight_stage1), beta, linear_beta)
    else:
        if pairing == "halves" and activation != ActivationType.Swiglu:
            flags |= _ops.QUANTIZE_X
        gate = Activation(_FUNCTIONS[activation], pairing, swiglu_limit or None)
        names = f"hidden_states {_W1} {_W2} {_ROUTING}"
        y = _ops.fused_experts(names, x, *up, *down, *routing, flags, *gate, bool(doweight_stage1), "exact")
    return y if dtype is None else y.to(dtype)


def _floats(hidden_states: Tensor, a1_scale: Tensor | None) -> Tensor:
    """bf16 holds MXFP4 exactly, and quantizing it again gives the same values."""
    if getattr(hidden_states, "dtype", None) not in (dtypes.fp4x2, dtypes.u8):
        return hidden_states
    if a1_scale is None:
        raise TypeError("hidden_states holds MXFP4 codes and a1_scale is None, expected their plain scales")
    return _ops.dequantize(hidden_states, a1_scale, None, 0, dtypes.bf16)


def _situv2_layer(
    x: Tensor,
    up: tuple[Any, ...],
    down: tuple[Any, ...],
    routing: tuple[Any, ...],
    flags: int,
    pairing: str,
    weigh_input: bool,
    beta: float | None,
    linear_beta: float | None,
) -> Tensor:
    """The kernels lack this activation, so it runs between two grouped products."""
    if beta is None or linear_beta is None:
        raise ValueError("Situv2 needs beta and linear_beta: aiter's kernels disagree on what None stands for")
    ids, weights, *held = routing
    plain = flags, *Activation("none"), "exact"
    joined = _ops.grouped_gemm(
        f"hidden_states {_W1} {_ROUTING}", x, *up, ids, weights if weigh_input else None, *held, *plain
    )
    gate, linear = (half.flatten(-2) for half in in_pairs(joined.float(), pairing).unbind(-2))
    hidden = beta * torch.tanh(gate / beta) * gate.sigmoid() * linear_beta * torch.tanh(linear / linear_beta)
    y = _ops.grouped_gemm(
        f"hidden_states {_W2} {_ROUTING}", hidden.to(x.dtype), *down, ids, None, *held, *plain
    ).float()
    if not weigh_input:
        y = y * torch.where(local_ids(ids, len(up[0]), *held) < 0, 0, weights)[..., None]
    return y.sum(-2).to(x.dtype)


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns fp32 weights and int32 ids [M, topk]: the largest of a softmax over `gating_output` [M, E]."""
    if (m := gating_output.shape[0]) != hidden_states.shape[0]:
        raise ValueError(f"gating_output has {m} rows, expected {hidden_states.shape[0]} like hidden_states")
    if topk_weights is None:
        topk_weights = gating_output.new_empty(m, topk, dtype=dtypes.fp32)
    if topk_ids is None:
        topk_ids = gating_output.new_empty(m, topk, dtype=dtypes.i32)
    if topk_ids.shape[-1] != topk:
        raise ValueError(f"topk_ids has shape {list(topk_ids.shape)}, expected [{m}, {topk}]")
    topk_softmax(topk_weights, topk_ids, None, gating_output, renormalize)
    return topk_weights[:m], topk_ids[:m]


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sorts the slots [M, T] by expert and then by token, for a kernel of the caller's. `fused_moe` does not need it.

    Returns the entries `slot * 2^24 + token`, each expert's filled to whole blocks with `T * 2^24 + M`; their weights;
    each block's local expert; [entries used, tokens]; and zeros [M, model_dim] to add into.
    """
    if return_local_topk_ids or flat or output_aux:
        raise refusal("return_local_topk_ids, flat or output_aux")
    if topk_ids.dim() != 2 or topk_ids.shape != topk_weights.shape:
        shapes = list(topk_ids.shape), list(topk_weights.shape)
        raise ValueError(f"topk_ids and topk_weights have shapes {shapes}, expected both [M, T]")
    m, top = topk_ids.shape
    if m >= 1 << SLOT_SHIFT or top > min(127, num_experts) or block_size < 1:
        raise ValueError(
            f"M, T and block_size are {m}, {top} and {block_size}, "
            "expected M below 2^24, T at most 127 and num_experts, and a positive block_size"
        )
    size, device = m * top + num_experts * block_size - top, topk_ids.device

    ids = local_ids(topk_ids, num_experts, None, expert_mask, num_local_tokens).flatten()
    experts, slots = torch.where(ids < 0, num_experts, ids).sort(stable=True)
    firsts = torch.searchsorted(experts, torch.arange(num_experts + 1, device=device))
    blocks = (firsts.diff() + block_size - 1) // block_size
    starts = torch.cat([blocks.new_zeros(1), blocks.cumsum(0)]) * block_size
    places = starts[experts] + torch.arange(m * top, device=device) - firsts[experts]
    places = torch.where(experts < num_experts, places, size)  # empty slots go to an entry that is cut off

    entries = ids.new_full((size + 1,), (top << SLOT_SHIFT) + m).scatter(
        0, places, (slots % top << SLOT_SHIFT) + slots // top
    )
    weights = torch.zeros(size + 1, dtype=dtypes.fp32, device=device).scatter(
        0, places, topk_weights.flatten()[slots].float()
    )
    owners = torch.searchsorted(starts, torch.arange(0, size, block_size, device=device), right=True) - 1
    tokens = ids.new_full((), m) if num_local_tokens is None else num_local_tokens.reshape(()).clamp(0, m)
    buffer_shape = (m, model_dim) if accumulate or expert_mask is not None else (0, 0)
    return (
        entries[:size].int(),
        weights[:size],
        torch.where(owners < num_experts, owners, -1).int(),
        torch.stack([starts[-1], tokens]).int(),
        torch.zeros(buffer_shape, dtype=moebuf_dtype, device=device),
    )
