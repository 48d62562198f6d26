"""Dense products of joined layers: an activation in the epilogue, and a global scale for each row."""

import pytest
import torch

import aiter_go
import reference as ref
import stacks
from aiter_go import Activation

BF16, F16, F32 = ref.FLOATS


def multiply(x, stack, activation, global_scale=None):
    """By the one expert of a stack."""
    q, scale, zeros, _, bias, shuffled = stack.weights
    options = {"bias": None if bias is None else bias[0], "activation": activation}
    if zeros is not None:
        return aiter_go.awq_gemm(x, q[0], scale[0], zeros[0], **options)
    return aiter_go.weight_only_gemm(
        x, q[0], scale.flatten(0, -2), shuffled=shuffled, global_scale=global_scale, **options
    )


def check(layout, m, n, k, activation, device, dtype=BF16, *, bias=True, scales=None):
    stack = stacks.random_stack(layout, 1, n, k, device, scales or dtype, bias=bias)
    x = 2 * ref.random_floats(m, k, device=device, dtype=dtype)
    rows = None if stack.plain.global_scale is None else stack.plain.global_scale * (0.5 + torch.rand(n)).to(device)
    got = multiply(x, stack, activation, rows)
    assert got.dtype == dtype
    factor, addend = 1.0 if rows is None else rows.double(), stack.plain.bias.double() if bias else 0.0
    joined = stacks.product(x.double(), stack.decode(0, dtype), factor, addend)
    stacks.assert_within(got, stacks.activate(activation or stacks.NO_ACTIVATION, *joined))


@pytest.mark.parametrize("m", [1, 130])
@pytest.mark.parametrize("layout", stacks.LAYOUTS)
def test_joined_gate_and_up(layout, m, device):
    check(layout, m, 352, 256, Activation(), device, bias=m > 1)


@pytest.mark.parametrize(
    ("layout", "dtype", "activation"),
    [
        ("mxfp4", F16, Activation("gelu", "runs16")),
        ("mxfp4", F32, Activation("silu", limit=1.5)),
        ("mxfp4_shuffled", BF16, Activation("clamped_swiglu", "alternate")),
        ("nvfp4", BF16, Activation("gelu_tanh", "alternate")),
        ("nvfp4", F16, Activation("relu2")),
        ("awq", F16, Activation("clamped_swiglu", "runs16", 2.0, 1.25)),
        ("awq", BF16, Activation("none")),
    ],
    ids=str,
)
def test_activations_and_pairings(layout, dtype, activation, device):
    check(layout, 9, 288, 256, activation, device, dtype)


@pytest.mark.parametrize(
    ("layout", "n", "k"), [("mxfp4", 2, 2), ("mxfp4", 270, 70), ("mxfp4_shuffled", 48, 2880), ("awq", 2072, 24)]
)
def test_sizes_that_fill_no_tile(layout, n, k, device):
    for m in (0, 1, 7):
        check(layout, m, n, k, Activation(), device)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 16, 2100])
@pytest.mark.parametrize("layout", ["mxfp4_shuffled", "nvfp4", "awq"])
def test_a_large_mlp(layout, m):
    check(layout, m, 5760, 4096, Activation(), "cuda", bias=False)


@pytest.mark.parametrize(("m", "k"), [(1, 4096), (9, 16), (130, 256)])
def test_a_global_scale_for_each_row(m, k, device):
    check("nvfp4", m, 200, k, None, device)


def test_one_global_scale_as_a_number_or_a_tensor(device):
    stack, x = stacks.random_stack("nvfp4", 1, 64, 128, device), ref.random_floats(2, 3, 128, device=device)
    expected = stacks.activate(Activation(), *stacks.product(x.double(), stack.decode(0, BF16), 0.03125))
    for global_scale in (0.03125, torch.tensor(0.03125, device=device)):
        stacks.assert_within(multiply(x, stack, "silu", global_scale), expected)


@pytest.mark.parametrize("m", [1, 256])
def test_awq_weights_are_rounded_once_to_bf16(m, device):
    """Rows of the identity read the weights out. The fp16 scales take every exponent, the subnormal one too."""
    qweight, _, qzeros = ref.random_awq(512, 256, 128, device)
    scales = torch.randint(0x7C00, (2, 512), dtype=torch.int16).view(F16).to(device)
    got = aiter_go.awq_gemm(torch.eye(m, 256, dtype=BF16, device=device), qweight, scales, qzeros)
    assert torch.equal(got.double(), ref.decode_awq(qweight, scales, qzeros, BF16)[:m])


def test_gated_awq_with_fp16_scales_under_bf16(device):
    check("awq", 9, 256, 256, Activation(), device, scales=F16)


def test_rows_must_pair_up():
    x, stack = torch.zeros(1, 32), stacks.random_stack("mxfp4", 1, 48, 32, "cpu")
    with pytest.raises(ValueError, match='has N = 48, expected gate and up rows in whole pairs of "runs16"'):
        multiply(x, stack, Activation(pairing="runs16"))
    with pytest.raises(ValueError, match=r"global_scale has shape \[24\], expected one element, or \[48\]"):
        multiply(x, stack, "silu", torch.ones(24))
