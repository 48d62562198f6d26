"""The products with an activation or a routing. Each body allocates the result: see `registry.operator`."""

from torch import Tensor

from aiter_go._ops.registry import operator


def _columns(q: Tensor, zeros: Tensor | None, activation: str) -> int:
    n = q.shape[-2] if zeros is None else 8 * q.shape[-1]
    return n if activation in ("none", "relu2") else n // 2


@operator({})
def gated_gemm(
    names: str,
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None,
    bias: Tensor | None,
    flags: int,
    factor: float,
    activation: str,
    pairing: str,
    limit: float | None,
    alpha: float,
) -> Tensor:
    return x.new_empty(*x.shape[:-1], _columns(q, zeros, activation))


@operator({})
def grouped_gemm(
    x: Tensor,
    w_q: Tensor,
    w_scale: Tensor,
    w_zeros: Tensor | None,
    w_global_scale: Tensor | None,
    w_bias: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    num_tokens: Tensor | None,
    flags: int,
    activation: str,
    pairing: str,
    limit: float | None,
    alpha: float,
) -> Tensor:
    return x.new_empty(*topk_ids.shape, _columns(w_q, w_zeros, activation))


@operator({})
def fused_experts(
    x: Tensor,
    up_q: Tensor,
    up_scale: Tensor,
    up_zeros: Tensor | None,
    up_global_scale: Tensor | None,
    up_bias: Tensor | None,
    down_q: Tensor,
    down_scale: Tensor,
    down_zeros: Tensor | None,
    down_global_scale: Tensor | None,
    down_bias: Tensor | None,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    expert_mask: Tensor | None,
    num_tokens: Tensor | None,
    flags: int,
    activation: str,
    pairing: str,
    limit: float | None,
    alpha: float,
    weigh_input: bool,
) -> Tensor:
    return x.new_empty(*x.shape)
