"""The public operators on stacks of experts, and the types that describe them. docs/experts.md has the layouts."""

from typing import NamedTuple

from torch import Tensor

from aiter_go import _ops

_BOTH_SHUFFLED = _ops.W_SHUFFLED | _ops.W_SCALE_SHUFFLED


class ExpertWeights(NamedTuple):
    """The packed weights [N, K] of E experts, stacked along a first axis.

    FP4 has `q` [E, N, K/2], and `scale` as E8M0 or uint8 [E, N, ceil(K/32)] for MXFP4, or as `float8_e4m3fn`
    [E, N, K/16] for NVFP4. AWQ has `q` [E, K, N/8], `scale` [E, K/G, N] and `zeros` [E, K/G, N/8].
    `global_scale` is fp32 [E], or [E, 2] for the gate rows and the up rows. `bias` is [E, N].
    With `shuffled`, `q` is as from `shuffle_weight`, and MXFP4 scales as from `e8m0_shuffle` of all E*N rows.
    """

    q: Tensor
    scale: Tensor
    zeros: Tensor | None = None
    global_scale: Tensor | None = None
    bias: Tensor | None = None
    shuffled: bool = False


class Activation(NamedTuple):
    """What follows a product, from the value g of a gate row and the value u of its up row.

    `function` is "silu", "gelu" or "gelu_tanh" for `f(g) * u`, or gpt-oss's "clamped_swiglu" for
    `g * sigmoid(alpha * g) * (u + 1)`. "relu2" is `max(g, 0) ** 2` of every row, and "none" leaves them alone.
    `pairing` is "halves" (all gate rows first), "runs16" (16 gate rows, their up rows, and so on) or "alternate".
    `limit` first clamps g from above and u from both sides. None is no limit, or 7 for "clamped_swiglu".
    """

    function: str = "silu"
    pairing: str = "halves"
    limit: float | None = None
    alpha: float = 1.702


def _names(*stacks: str) -> str:
    fields = [f"{stack}.{field}" for stack in stacks for field in ExpertWeights._fields[:5]]
    return " ".join(["x", *fields, "topk_ids topk_weights expert_map expert_mask num_tokens"])


_LAYER_NAMES, _GROUPED_NAMES = _names("up", "down"), _names("w")
_NO_ACTIVATION = Activation("none")


def as_activation(activation: Activation | str | None) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if activation is None:
        return _NO_ACTIVATION
    if not isinstance(activation, str):
        raise TypeError(f"activation is of type {type(activation).__name__}, expected an Activation, a str or None")
    return Activation(activation)


def _flags(name: str, weights: ExpertWeights, quantize_activations: bool) -> int:
    if not isinstance(weights, ExpertWeights):
        raise TypeError(f"{name} is of type {type(weights).__name__}, expected ExpertWeights")
    return (_BOTH_SHUFFLED if weights.shuffled else 0) | (_ops.QUANTIZE_X if quantize_activations else 0)


def fused_experts(
    x: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: Activation | str | None = "silu",
    quantize_activations: bool = False,
    weigh_input: bool = False,
    expert_map: Tensor | None = None,
    expert_mask: Tensor | None = None,
    num_tokens: Tensor | None = None,
    precision: str = "exact",
) -> Tensor:
    """Runs a layer of experts on `x` [..., H], and returns the weighted sum of each token's slots, like `x`.

    A slot of `topk_ids` and `topk_weights` [..., T], with expert e and weight p, adds
    `p * (activation(x @ up[e].T + bias) @ down[e].T + bias)`. An id out of range adds nothing.
    `weigh_input` moves p onto `x`. `quantize_activations` rounds the inputs of both products to MXFP4.

    `expert_map` (each global expert's local index, or -1) or `expert_mask` (1 for each that is held here) make the ids
    global. Tokens from `num_tokens` on get zeros. All three are int32, on the device.
    `precision` is as for `weight_only_gemm`.
    """
    flags = _flags("up", up, quantize_activations)
    if _flags("down", down, quantize_activations) != flags:
        raise ValueError(f"down.shuffled is {down.shuffled}, expected {up.shuffled} like up.shuffled")
    routing = topk_ids, topk_weights, expert_map, expert_mask, num_tokens
    return _ops.fused_experts(
        _LAYER_NAMES, x, *up[:5], *down[:5], *routing, flags, *as_activation(activation), bool(weigh_input), precision
    )


def grouped_gemm(
    x: Tensor,
    w: ExpertWeights,
    topk_ids: Tensor,
    topk_weights: Tensor | None = None,
    *,
    activation: Activation | str | None = None,
    quantize_activations: bool = False,
    expert_map: Tensor | None = None,
    expert_mask: Tensor | None = None,
    num_tokens: Tensor | None = None,
    precision: str = "exact",
) -> Tensor:
    """Returns `activation(p * x @ w[e].T + bias)` for each slot of `topk_ids` [..., T], as [..., T, N].

    `x` is [..., K] for each token, or [..., T, K] for each slot. p is the slot's entry of `topk_weights`, or 1.
    A gated activation halves N, and an empty slot gets zeros. The options are those of `fused_experts`.
    """
    flags = _flags("w", w, quantize_activations)
    routing = topk_ids, topk_weights, expert_map, expert_mask, num_tokens
    return _ops.grouped_gemm(_GROUPED_NAMES, x, *w[:5], *routing, flags, *as_activation(activation), precision)
