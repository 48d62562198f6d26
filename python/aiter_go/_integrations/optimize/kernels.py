"""The small operations of a block, each as one Triton kernel. They compute in fp32 and round once.

From sm_90 on they are dependent launches, like our products, which fetch weights while these kernels run.
"""
# Triton reads annotations as types of its own, so the kernels' tensors and sizes have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FUNCTIONS = ("silu", "gelu", "gelu_tanh")
_GATE_BLOCK = 1024


@functools.cache
def _options(device: torch.device) -> dict[str, Any]:
    dependent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"DEPENDENT": dependent, "launch_pdl": dependent}


@triton.jit
def _begin(DEPENDENT: tl.constexpr):
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit(do_not_specialize=["inner"])
def _norm(
    x, addend, weight, total, y, inner, outer_stride, inner_stride, eps,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    _begin(DEPENDENT)
    factors = tl.load(weight + columns, inside).to(tl.float32) + OFFSET
    start = row // inner * outer_stride + row % inner * inner_stride
    values = tl.load(x + start + columns, inside, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + row * WIDTH + columns, inside, other=0.0).to(tl.float32)
        values = values.to(total.dtype.element_ty).to(tl.float32)
        tl.store(total + row * WIDTH + columns, values, inside)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    tl.store(y + row * WIDTH + columns, values * scale * factors, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * (weight + offset)`. The heads of a slice of a joined product are read in place."""
    if x.dim() == 4 and x.stride(1) < x.stride(2):  # [batch, head, token, width], transposed from the product
        return rms_norm(x.transpose(1, 2), weight, eps, offset).transpose(1, 2)
    return _run_norm(x, None, weight, None, eps, offset)


def add_and_norm(x: Tensor, addend: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The sum of two tensors of one shape and dtype, and its `rms_norm`."""
    total = x.new_empty(x.shape)
    return total, _run_norm(x, addend.contiguous(), weight, total, eps, offset)


def _run_norm(
    x: Tensor, addend: Tensor | None, weight: Tensor, total: Tensor | None, eps: float, offset: float
) -> Tensor:
    y, width = x.new_empty(x.shape), x.shape[-1]
    rows = _unit_stride(x.reshape(-1, x.shape[-2] if x.dim() == 4 else 1, width))
    block = triton.next_power_of_2(width)
    _norm[(y.numel() // width,)](
        rows, addend, weight, total, y, rows.shape[1], rows.stride(0), rows.stride(1), eps, offset, width, block,
        num_warps=min(max(block // 256, 1), 16), **_options(x.device),
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    q, k, cos, sin, y, tokens, q_batch, q_head, q_token, k_batch, k_head, k_token, table_batch,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, WIDTH: tl.constexpr, TURNED: tl.constexpr, TABLE: tl.constexpr,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program turns 8 heads of one token. The heads of k follow those of q."""
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    heads, columns = tl.program_id(1) * 8 + tl.arange(0, 8)[:, None].to(tl.int64), tl.arange(0, BLOCK)[None, :]
    of_q, of_k = heads < Q_HEADS, (heads >= Q_HEADS) & (heads < Q_HEADS + K_HEADS)
    inside, turned, first = columns < WIDTH, columns < TURNED, columns < TURNED // 2
    partners = tl.where(first, columns + TURNED // 2, columns - TURNED // 2)
    q += batch * q_batch + token * q_token + heads * q_head
    k += batch * k_batch + token * k_token + (heads - Q_HEADS) * k_head
    angles = batch * table_batch + token * TABLE + columns % TABLE
    _begin(DEPENDENT)
    own = tl.where(of_q, tl.load(q + columns, of_q & inside), tl.load(k + columns, of_k & inside)).to(tl.float32)
    other = tl.where(of_q, tl.load(q + partners, of_q & turned), tl.load(k + partners, of_k & turned)).to(tl.float32)
    cosines, sines = tl.load(cos + angles).to(tl.float32), tl.load(sin + angles).to(tl.float32)
    result = tl.where(turned, own * cosines + tl.where(first, -other, other) * sines, own)
    tl.store(y + (row * (Q_HEADS + K_HEADS) + heads) * WIDTH + columns, result, (of_q | of_k) & inside)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, turned: int) -> tuple[Tensor, Tensor]:
    """The rotary embedding of q and k [batch, head, token, width]: column i pairs with i + `turned` / 2.

    The tables are [batch or 1, token, `turned` or half of it]. Columns from `turned` on pass unchanged.
    """
    q, k, cos, sin = _unit_stride(q), _unit_stride(k), cos.contiguous(), sin.contiguous()
    (batch, q_heads, tokens, width), k_heads = q.shape, k.shape[1]
    y = q.new_empty(batch, tokens, q_heads + k_heads, width)
    _rotate[(batch * tokens, triton.cdiv(q_heads + k_heads, 8))](
        q, k, cos, sin, y, tokens, *q.stride()[:3], *k.stride()[:3], cos.stride(0) if len(cos) > 1 else 0,
        q_heads, k_heads, width, turned, cos.shape[-1], triton.next_power_of_2(width), **_options(q.device),
    )  # fmt: skip
    return y.transpose(1, 2).split_with_sizes((q_heads, k_heads), 1)  # type: ignore[return-value]


@triton.jit(do_not_specialize=["slots"])
def _write(
    k, v, keys, values, position, slots, k_batch, k_head, v_batch, v_head,
    K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    batch, head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    _begin(DEPENDENT)
    key = tl.load(k + batch * k_batch + head * k_head + columns, columns < K_WIDTH)
    value = tl.load(v + batch * v_batch + head * v_head + columns, columns < V_WIDTH)
    row = (batch * tl.num_programs(1) + head) * slots + tl.load(position) % slots
    tl.store(keys + row * K_WIDTH + columns, key, columns < K_WIDTH)
    tl.store(values + row * V_WIDTH + columns, value, columns < V_WIDTH)


def write(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> None:
    """Puts one token's k and v into slot `position` modulo the slots of contiguous [batch, head, slot, width]."""
    k, v, widths = _unit_stride(k), _unit_stride(v), (k.shape[-1], v.shape[-1])
    _write[k.shape[:2]](
        k, v, keys, values, position, keys.shape[2], *k.stride()[:2], *v.stride()[:2],
        *widths, triton.next_power_of_2(max(widths)), num_warps=1, **_options(k.device),
    )  # fmt: skip


@triton.jit
def _gate(x, y, FUNCTION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    _begin(DEPENDENT)
    gate = tl.load(x + 2 * row * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    if FUNCTION == "silu":
        share = tl.sigmoid(gate)
    elif FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(y + row * WIDTH + columns, gate * share * up, inside)


def gate(x: Tensor, function: str) -> Tensor:
    """`function` of the first half of each row, times the second half."""
    width = x.shape[-1] // 2
    y = x.new_empty(*x.shape[:-1], width)
    grid = y.numel() // width, triton.cdiv(width, _GATE_BLOCK)
    _gate[grid](x.contiguous(), y, function, width, _GATE_BLOCK, **_options(x.device))
    return y


@triton.jit
def _route(
    logits, weights, ids,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """An expert's place is found by one integer maximum, of its logit's ordered bits above its reversed number."""
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    _begin(DEPENDENT)
    values = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, other=-float("inf")).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    keys = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + (BLOCK - experts)
    places = tl.full([BLOCK], CHOSEN, tl.int32)
    for place in range(CHOSEN):
        free = (places == CHOSEN) & (experts < EXPERTS)
        places = tl.where(keys == tl.max(tl.where(free, keys, -(2**63)), 0), place, places)
    chosen, shares = places < CHOSEN, tl.exp(values - tl.max(values, 0))
    total = tl.sum(tl.where(chosen, shares, 0.0) if RENORMALIZE else shares, 0)
    tl.store(weights + row * CHOSEN + places, shares / total, chosen)
    tl.store(ids + row * CHOSEN + places, experts, chosen)


def route(logits: Tensor, count: int, renormalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The `count` largest of each row's softmax, which may be made to sum to 1, and their indices."""
    rows, experts = logits.shape
    weights, ids = (logits.new_empty(rows, count, dtype=each) for each in (dtype, torch.long))
    _route[(rows,)](
        logits.contiguous(), weights, ids, experts, count, renormalize, triton.next_power_of_2(experts),
        num_warps=1, **_options(logits.device),
    )  # fmt: skip
    return weights, ids


def _unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
