"""The fused quantizers round their fp32 value, not a 16-bit copy of it."""

import pytest
import torch

import reference as ref
from aiter_go.ops.triton.activation import act_mul_and_mxfp4_quant
from aiter_go.ops.triton.quant import fused_rms_mxfp4_quant

# Room for fp32 sums, rsqrt and exp; a 16-bit intermediate would be off by 2^-11 or more.
SLACK = 2.0**-16
ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x / 2 * torch.erfc(-x / 2**0.5),
    "gelu_tanh": lambda x: x * (2 * (2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).sigmoid(),
}
SHAPES = [(1, 2), (3, 34), (33, 192), (260, 1000), (2, 16448)]


def rms_norm(x, weight, epsilon):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def assert_quantized(q, scale, exact):
    """(q, scale) is what quantizing gives for some values within SLACK of the exact ones."""
    assert (q.dtype, scale.dtype) == (torch.uint8, torch.uint8)
    ends = exact * (1 - SLACK), exact * (1 + SLACK)
    (least_q, least), (_, greatest) = (ref.quantize_mxfp4(end) for end in ends)
    assert (q.shape, scale.shape) == (least_q.shape, least.shape)
    assert ((scale == least) | (scale == greatest)).all()
    steps = ref.decode_e8m0(scale).repeat_interleave(32, -1)[..., : exact.shape[-1]]
    low, high = (ref.decode_e2m1(ref.pack(ref.e2m1_codes(end / steps, end < 0))) for end in ends)
    assert ((ref.decode_e2m1(q) == low) | (ref.decode_e2m1(q) == high)).all()


def assert_rounded(out, exact, dtype):
    assert out.dtype == dtype
    torch.testing.assert_close(out.double(), exact, rtol=ref.UNIT_ROUNDOFF[dtype] + SLACK, atol=2.0**-25)


@pytest.mark.parametrize(("m", "k"), SHAPES)
@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_norm_alone(device, m, k, dtype):
    x, weight = (ref.random_floats(*shape, device=device, dtype=dtype) for shape in ((m, k), (k,)))
    x[0] *= 300  # its squares overflow fp16
    (q, scale), *absent = fused_rms_mxfp4_quant(x, weight, 0.25)
    assert absent == [None, None, None]
    assert_quantized(q, scale, rms_norm(x, weight, 0.25))


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_norm_with_everything(device, layout):
    (m, k), k2, dtype = ref.pick(SHAPES), ref.pick([1, 7, 512, 1100]), ref.pick(ref.FLOATS)
    shapes = (m, k), (k,), (m, k2), (k2,), (m, k)
    guarded = [ref.Guarded(ref.random_floats(*shape, device=device, dtype=dtype), layout) for shape in shapes]
    x1, weight1, x2, weight2, res1 = (each.tensor for each in guarded)
    (q, scale), out1, out2, out_res1 = fused_rms_mxfp4_quant(
        x1, weight1, 1e-6, x2, weight2, 0.5, res1, output_unquantized_inp1=True
    )
    total = x1.float() + res1.float()
    ref.assert_same(out_res1, total.to(dtype))
    assert_quantized(q, scale, rms_norm(total, weight1, 1e-6))
    assert_rounded(out1, rms_norm(total, weight1, 1e-6), dtype)
    assert_rounded(out2, rms_norm(x2, weight2, 0.5), dtype)
    for each in guarded:
        each.assert_unchanged()


def test_norm_with_fp32_weights_and_special_rows(device):
    x = ref.random_floats(3, 64, device=device)
    weight = ref.random_floats(64, device=device, dtype=torch.float32)
    x[0], x[1, 5] = 0, torch.nan
    (q, scale), *_ = fused_rms_mxfp4_quant(x, weight, 1e-6)
    assert scale[:2].tolist() == [[0, 0], [255, 255]]
    assert_quantized(q, scale, rms_norm(x, weight, 1e-6))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_gated(device, activation, layout):
    m, k = ref.pick(SHAPES)
    x = ref.strided(ref.random_floats(m, 2 * k, device=device, dtype=ref.pick(ref.FLOATS)), layout)
    gate, up = x.double().chunk(2, -1)
    assert_quantized(*act_mul_and_mxfp4_quant(x, activation), ACTIVATIONS[activation](gate) * up)


@pytest.mark.cuda
@pytest.mark.parametrize("k", [1000, 2048])
def test_gated_so_large_that_a_thread_takes_several_octets(k):
    x = ref.random_floats(2**22 // k + 3, 2 * k, device="cuda")
    gate, up = x.double().chunk(2, -1)
    assert_quantized(*act_mul_and_mxfp4_quant(x, "silu"), ACTIVATIONS["silu"](gate) * up)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_far_from_zero(device, activation):
    x = 2 * ref.random_floats(256, 1024, device=device)
    x[0, :4] = torch.tensor([100, -100, 1e20, -1e20], device=device)
    x[1, 40] = torch.nan
    gate, up = x.double().chunk(2, -1)
    assert_quantized(*act_mul_and_mxfp4_quant(x, activation), ACTIVATIONS[activation](gate) * up)


@pytest.mark.parametrize("kind", ["norm", "gated"])
@pytest.mark.parametrize(("m", "k"), [(33, 192), (260, 1000)])
def test_scale_layouts(device, kind, m, k):
    x, weight = ref.random_floats(m, 2 * k, device=device), ref.random_floats(2 * k, device=device)

    def quantize(**options):
        if kind == "norm":
            return fused_rms_mxfp4_quant(x, weight, 1e-6, **options)[0]
        return act_mul_and_mxfp4_quant(x, "silu", **options)

    plain_q, plain = quantize()
    for options, want in (
        ({"scale_shuffle_padding": True}, ref.pad_scale(plain)),
        ({"shuffle": True}, ref.e8m0_shuffle(plain)),
        ({"shuffle": True, "scale_shuffle_padding": True}, ref.e8m0_shuffle(plain)),
    ):
        q, scale = quantize(**options)
        ref.assert_same(q, plain_q)
        ref.assert_same(scale, want)
