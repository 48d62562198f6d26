"""Gradients through experts and gated products, against autograd on decoded weights in float64."""

import math

import pytest
import torch

import aiter_go
import reference as ref
import stacks
from aiter_go import Activation


def decoded(stack, pairing):
    weights = torch.stack([stack.decode(expert, torch.bfloat16) for expert in range(len(stack))])
    if (scales := stack.plain.global_scale) is not None:
        rows = stacks.is_up_row(weights.shape[1], pairing, weights.device).long()
        weights = weights * (scales[:, rows, None] if scales.dim() == 2 else scales[:, None, None])
    return weights


def grouped64(x, stack, bias, ids, weights, activation, quantize=False):
    if quantize:
        x = x + (ref.decode_mxfp4(*ref.quantize_mxfp4(x.detach().bfloat16(), "rceil")) - x).detach()
    x = x if x.dim() == 3 else x[:, None]
    joined = (decoded(stack, activation.pairing)[ids] @ x[..., None])[..., 0] * weights[..., None] + bias[ids]
    return stacks.activate(activation, joined, torch.zeros_like(joined))[0] * (ids >= 0)[..., None]


def compare(ours, exact, *leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    doubles = [leaf.detach().double().requires_grad_() for leaf in leaves]
    y = ours(*leaves)
    grad = ref.random_floats(*y.shape, device=y.device, dtype=y.dtype)
    wanted = torch.autograd.grad(exact(*doubles), doubles, grad.double())
    for got, want in zip(torch.autograd.grad(y, leaves, grad), wanted, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=want.abs().max().item() / 50)


@pytest.mark.parametrize(
    ("layout", "activation", "options"),
    [
        ("mxfp4", Activation(), {}),
        ("mxfp4", Activation(), {"quantize_activations": True}),
        ("mxfp4_shuffled", Activation("clamped_swiglu", "runs16"), {}),
        ("nvfp4", Activation("gelu", "alternate"), {"weigh_input": True}),
        ("nvfp4_shuffled", Activation("gelu_tanh"), {}),
        ("awq", Activation("relu2"), {}),
    ],
    ids=str,
)
def test_a_layer(layout, activation, options, device):
    gated, quantize = activation.function != "relu2", "quantize_activations" in options
    up = stacks.random_stack(layout, 4, 64 * (1 + gated), 128, device, bias=True, two_globals=gated)
    down = stacks.random_stack(layout, 4, 128, 64, device, bias=True)
    ids, weights = stacks.random_routing(7, 3, 2, device)
    ids[0, 1] = -1

    def ours(x, weights, up_bias, down_bias):
        both = up.weights._replace(bias=up_bias), down.weights._replace(bias=down_bias)
        return aiter_go.fused_experts(x, *both, ids, weights, activation=activation, **options)

    def exact(x, weights, up_bias, down_bias):
        ones = torch.ones_like(weights)
        first, last = (weights, ones) if "weigh_input" in options else (ones, weights)
        hidden = grouped64(x, up, up_bias, ids, first, activation, quantize)
        y = grouped64(hidden, down, down_bias, ids, ones, stacks.NO_ACTIVATION, quantize)
        return (y * last[..., None]).sum(1)

    compare(ours, exact, ref.random_floats(7, 128, device=device), weights, up.plain.bias, down.plain.bias)


@pytest.mark.parametrize("shape", [(7, 128), (7, 2, 128)])
@pytest.mark.parametrize("compiled", [False, True])
def test_one_product(shape, compiled):
    stack, (ids, weights) = (
        stacks.random_stack("mxfp4", 3, 64, 128, "cpu", bias=True),
        stacks.random_routing(7, 3, 2, "cpu"),
    )

    def ours(x, weights, bias):
        return aiter_go.grouped_gemm(x, stack.weights._replace(bias=bias), ids, weights, activation="silu")

    compare(
        torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours,
        lambda x, weights, bias: grouped64(x, stack, bias, ids, weights, Activation()),
        ref.random_floats(*shape, device="cpu", dtype=torch.float16),
        weights,
        stack.plain.bias,
    )


@pytest.mark.parametrize("weigh_input", [False, True])
def test_empty_slots_get_no_gradient(weigh_input):
    up, down = (stacks.random_stack("mxfp4", 2, n, k, "cpu").weights for n, k in [(64, 64), (64, 32)])
    x, ids, weights = torch.randn(4, 64), torch.tensor([[0, 2], [1, 2], [2, 9], [0, 2]]), torch.rand(4, 2)
    x[3], weights[3], weights[1, 0], weights[2, 1] = math.nan, math.nan, math.nan, math.nan
    held = {"expert_mask": torch.tensor([1, 0, 1]).int(), "num_tokens": torch.tensor(3).int()}
    y = aiter_go.fused_experts(
        x.requires_grad_(), up, down, ids, weights.requires_grad_(), weigh_input=weigh_input, **held
    )
    y.backward(torch.ones(4, 64).index_fill(0, torch.tensor(3), math.nan))
    assert torch.equal(weights.grad != 0, weights.isfinite())
    assert x.grad[:3].isfinite().all() and x.grad[:3].any(1).all() and not x.grad[3].any()


@pytest.mark.parametrize("layout", ["nvfp4_shuffled", "awq"])
def test_a_gated_product(layout, device):
    stack = stacks.random_stack(layout, 1, 128, 128, device, torch.float16, bias=True, two_globals=True)
    q, scale, zeros, scales, bias, shuffled = stack.weights
    ids = torch.zeros(7, 1, dtype=torch.long, device=device)

    def ours(x, bias):
        if zeros is not None:
            return aiter_go.awq_gemm(x, q[0], scale[0], zeros[0], bias=bias, activation="silu")
        options = {"shuffled": shuffled, "global_scale": scales[0].repeat_interleave(64)}
        return aiter_go.weight_only_gemm(x, q[0], scale[0], bias=bias, activation="silu", **options)

    def exact(x, bias):
        return grouped64(x, stack, bias, ids, ids + 1, Activation())[:, 0]

    compare(ours, exact, ref.random_floats(7, 128, device=device), bias)
