"""Random stacks of experts, and what their products must give: float64 values, each with a bound on its error."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import reference as ref
from aiter_go import Activation, ExpertWeights

LAYOUTS = ("mxfp4", "mxfp4_shuffled", "nvfp4", "nvfp4_shuffled", "awq")
NO_ACTIVATION = Activation("none")


@dataclass
class Stack:
    plain: ExpertWeights
    weights: ExpertWeights  # in the layout that was asked for

    def __len__(self):
        return len(self.plain.q)

    def decode(self, expert, dtype):
        """[N, K] for activations of `dtype`, without the global scale."""
        q, scale, zeros = self.plain.q[expert], self.plain.scale[expert], self.plain.zeros
        if zeros is not None:
            return ref.decode_awq(q, scale, zeros[expert], dtype).T
        return ref.decode_nvfp4(q, scale) if scale.dtype == torch.float8_e4m3fn else ref.decode_mxfp4(q, scale)


def random_stack(layout, count, n, k, device, dtype=torch.bfloat16, *, bias=False, two_globals=False, group=None):
    """Weights that keep normal activations about as large as they are. AWQ's scales and the bias have `dtype`."""
    zeros = global_scale = None
    if layout == "awq":
        group = group or math.gcd(k, 128)
        q, zeros = (ref.random_bytes(count, rows, n // 2, device=device).view(torch.int32) for rows in (k, k // group))
        scale = ((0.5 + torch.rand(count, k // group, n)) / (4 * k**0.5)).to(device, dtype)
    elif layout.startswith("nvfp4"):
        q, scale = (t.unflatten(0, (count, n)) for t in ref.random_nvfp4(count * n, k, device))
        global_scale = ((0.5 + torch.rand((count, 2) if two_globals else (count,))) / (3 * k**0.5)).to(device)
    else:
        middle = 126 - round(math.log2(k) / 2)
        q, scale = (t.unflatten(0, (count, n)) for t in ref.random_mxfp4(count * n, k, device, middle - 1, middle + 1))
    biases = ref.random_floats(count, n, device=device, dtype=dtype) if bias else None
    plain = ExpertWeights(q, scale, zeros, global_scale, biases)
    if not layout.endswith("shuffled"):
        return Stack(plain, plain)
    if layout.startswith("mxfp4"):  # as little padding as the layout allows, all of it NaN
        scale = ref.e8m0_shuffle(scale.flatten(0, 1), padding=255, row_multiple=32)
    return Stack(plain, plain._replace(q=ref.shuffle_weight(q), scale=scale, shuffled=True))


def random_routing(m, count, top, device):
    """(ids, weights): different experts for each token."""
    weights, ids = torch.randn(m, count).softmax(-1).topk(top)
    return ids.int().to(device), weights.to(device)


def is_up_row(n, pairing, device):
    return torch.arange(n, device=device) // {"halves": n // 2, "runs16": 16, "alternate": 1}[pairing] % 2 == 1


def _apply(activation, gate, up):
    function, _, limit, alpha = activation
    if function == "clamped_swiglu" and limit is None:
        limit = 7
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    match function:
        case "clamped_swiglu":
            return gate * torch.sigmoid(alpha * gate) * (up + 1)
        case "relu2":
            return gate.relu() ** 2
        case "silu":
            return F.silu(gate) * up
    return F.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[function]) * up


def activate(activation, values, error):
    """The error is carried through by trying the corners of each element's range."""
    if activation.function == "none":
        return values, error
    gates = ups = slice(None)
    if activation.function != "relu2":
        ups = is_up_row(values.shape[-1], activation.pairing, values.device)
        gates = ~ups
    gate, up, gate_error, up_error = values[..., gates], values[..., ups], error[..., gates], error[..., ups]
    want = _apply(activation, gate, up)
    corners = [_apply(activation, gate + i * gate_error, up + j * up_error) for i in (-1, 1) for j in (-1, 1)]
    evaluation = 2.0**-20 * gate.abs() * (up.abs() + 1)
    return want, (torch.stack(corners) - want).abs().amax(0) + evaluation


def product(x, w, factor=1.0, bias=0.0, x_error=None):
    """(factor * x @ w.T + bias, the error of computing it in fp32)"""
    want = factor * (x @ w.T)
    spread = (x.shape[-1] + 128) * 2.0**-26 * x.abs() + (0 if x_error is None else x_error)
    return want + bias, abs(factor) * (spread @ w.abs().T) + 2.0**-22 * (want.abs() + abs(bias))


def _quantized(x, error):
    """x as MXFP4, and how far from that the same could come out for values within the error."""
    want, low, high = (ref.decode_mxfp4(*ref.quantize_mxfp4(x + sign * error, "rceil")) for sign in (0, -1, 1))
    least, most = (ref.quantize_mxfp4((x.abs() + sign * error).clamp(min=0), "rceil")[1] for sign in (-1, 1))
    other_scale = torch.where(least == most, 0, 2 * ref.decode_e8m0(most)).repeat_interleave(32, -1)[..., : x.shape[-1]]
    return want, torch.maximum((low - want).abs(), (high - want).abs()) + other_scale


def grouped(x, stack, ids, weights=None, activation=NO_ACTIVATION, quantize=False, x_error=None):
    """`grouped_gemm` before its last rounding, for local ids."""
    dtype, x = x.dtype, x.double()
    x_error = torch.zeros_like(x) if x_error is None else x_error
    if quantize:
        x, x_error = _quantized(x, x_error)
    if x.dim() == ids.dim():
        x, x_error = (t[..., None, :].expand(*ids.shape, -1) for t in (x, x_error))
    plain = stack.plain
    n = plain.q.shape[1] if plain.zeros is None else 8 * plain.q.shape[2]
    want, error = x.new_zeros(*ids.shape, n), x.new_zeros(*ids.shape, n)
    filled = (ids >= 0) & (ids < len(stack))
    for expert in ids[filled].unique().tolist():
        slots = ids == expert
        factor = 1.0 if weights is None else weights[slots].double()[:, None]
        if plain.global_scale is not None:
            own = plain.global_scale[expert].double().reshape(-1)
            factor = factor * (own[is_up_row(n, activation.pairing, x.device).long()] if len(own) == 2 else own)
        bias = 0.0 if plain.bias is None else plain.bias[expert].double()
        want[slots], error[slots] = product(x[slots], stack.decode(expert, dtype), factor, bias, x_error[slots])
    return activate(activation, want, error)


def rounding_error(values, error, dtype):
    return error + ref.UNIT_ROUNDOFF[dtype] * (values.abs() + error).clamp(min=torch.finfo(dtype).smallest_normal)


def experts(x, up, down, ids, weights, activation, quantize=False, weigh_input=False):
    """`fused_experts` before its last rounding, for local ids."""
    exact, error = grouped(x, up, ids, weights if weigh_input else None, activation, quantize)
    hidden = exact.to(x.dtype)
    ends = torch.stack([(exact + sign * error).to(x.dtype).double() for sign in (-1, 1)])
    y, error = grouped(hidden, down, ids, quantize=quantize, x_error=(ends - hidden.double()).abs().amax(0))
    filled = (ids >= 0) & (ids < len(up))
    p = torch.where(filled, 1 if weigh_input else weights.double(), 0)[..., None]
    error = rounding_error(y, error, x.dtype) + ids.shape[-1] * 2.0**-23 * y.abs()
    return (p * y).sum(-2), (p.abs() * error).sum(-2)


def _ranges(flags):
    """The positions that are set, as "0-15, 40"."""
    edges = F.pad(flags.int(), (1, 1)).diff().nonzero().reshape(-1, 2).tolist()
    words = [str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in edges]
    return ", ".join(words[:24]) + (f" and {len(words) - 24} more runs" if len(words) > 24 else "")


def assert_within(got, expected, ids=None):
    """`got` is `expected` = (values, error), rounded. A failure lists the wrong rows and columns, and their experts."""
    want, error = expected
    assert got.shape == want.shape
    bound = rounding_error(want, error, got.dtype)
    got, want, bound = (t.detach().double().flatten(0, -2) for t in (got, want, bound))
    wrong = ~((got - want).abs() <= bound)
    if wrong.any():
        rows, firsts = wrong.any(1), [tuple(place) for place in wrong.nonzero()[:3].tolist()]
        lines = [
            f"{int(wrong.sum())} of {list(wrong.shape)} miss the bound; "
            f"{int((wrong & got.isnan()).sum())} are NaN, {int((wrong & (got == 0)).sum())} are 0",
            f"rows {_ranges(rows)}",
            f"columns {_ranges(wrong.any(0))}",
            *(f"at {place}: got {got[place]:.6g}, want {want[place]:.6g} +- {bound[place]:.2g}" for place in firsts),
        ]
        if ids is not None:
            lines.append(f"their experts {ids.reshape(len(rows), -1)[rows].unique().tolist()[:32]}")
        raise AssertionError("\n".join(lines))
