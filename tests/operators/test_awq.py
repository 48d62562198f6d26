"""AWQ's layout: decoding bit for bit, products and rounding to nearest."""

import math

import pytest
import torch

import aiter_go
import reference as ref

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@each_dtype
def test_every_value_with_every_zero_point(device, dtype):
    """In every column of a word, with scales from subnormal to nearly the largest."""
    k, n = torch.arange(512)[:, None], torch.arange(128)
    qweight, qzeros = (ref.pack_awq((k[:rows] + n) % 16).to(device) for rows in (512, 16))
    info = torch.finfo(dtype)
    tiny = info.smallest_normal / 16 if dtype == torch.float16 else info.smallest_normal
    magnitudes = torch.tensor([tiny, 1e-4, 0.02, -0.02, 1, 300, info.max / 32, 0]).repeat_interleave(16)
    scales = (magnitudes * (1 + torch.rand(16, 128))).to(dtype).to(device)
    want = ref.decode_awq(qweight, scales, qzeros).to(dtype)
    ref.assert_same(aiter_go.awq_dequantize(qweight, scales, qzeros), want)
    identity = torch.eye(512, dtype=dtype, device=device)
    assert torch.equal(aiter_go.awq_gemm(identity, qweight, scales, qzeros), want)
    assert torch.equal(aiter_go.awq_gemm(identity[::37], qweight, scales, qzeros), want[::37])


@each_dtype
def test_dequantize_with_every_scale(device, dtype):
    scales = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(64, 1024)
    qweight, _, qzeros = ref.random_awq(1024, 64 * 8, 8, device)
    ref.assert_same(aiter_go.awq_dequantize(qweight, scales, qzeros), ref.decode_awq(qweight, scales, qzeros).to(dtype))


@pytest.mark.parametrize(("k", "group"), [(7, 1), (15, 3), (96, 8), (240, 48), (384, 64), (1024, 128), (344, 344)])
@each_dtype
def test_any_group_size(device, k, group, dtype):
    n = ref.pick([8, 40, 264])
    packed = ref.random_awq(n, k, group, device, dtype)
    w64 = ref.decode_awq(*packed)
    ref.assert_same(aiter_go.awq_dequantize(*packed), w64.to(dtype))
    x = ref.random_floats(ref.pick([1, 19, 70]), k, device=device, dtype=dtype, kind="heavy")
    y = aiter_go.awq_gemm(x, *packed)
    assert y.dtype == dtype
    ref.assert_product(y, x.double(), w64.T)


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_dequantize_each_argument_in_each_layout(device, layout):
    packed = ref.random_awq(72, 96, 32, device)
    for i, tensor in enumerate(packed):
        guarded = ref.Guarded(tensor, layout)
        out = aiter_go.awq_dequantize(*packed[:i], guarded.tensor, *packed[i + 1 :])
        ref.assert_same(out, ref.decode_awq(*packed).half())
        guarded.assert_unchanged()


def test_a_nan_scale_spoils_exactly_its_column(device):
    qweight, scales, qzeros = ref.random_awq(72, 96, 32, device)
    scales[2, 13] = torch.nan
    x = ref.random_floats(5, 96, device=device, dtype=torch.float16)
    y = aiter_go.awq_gemm(x, qweight, scales, qzeros)
    ref.assert_product(y, x.double(), ref.decode_awq(qweight, scales, qzeros).T)


@pytest.mark.parametrize("layout", ref.LAYOUTS)
@each_dtype
def test_quantize(device, layout, dtype):
    group = ref.pick([3, 32, 128])
    weight = ref.random_floats(ref.pick([8, 72]), group * ref.pick([1, 5]), device=device, dtype=dtype, kind="heavy")
    weight[0], weight[1], weight[2], weight[3] = 0, 0.37, weight[2].abs(), -weight[3].abs()
    packed = aiter_go.quantize_awq(ref.strided(weight, layout), group)
    for got, want in zip(packed, ref.quantize_awq(weight, group, dtype), strict=True):
        ref.assert_same(got, want)
    steps = packed[1].double().repeat_interleave(group, 0)
    assert ((ref.decode_awq(*packed) - weight.T).abs() <= 0.65 * steps).all()  # half a step, and 16-bit rounding


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_quantize_at_every_magnitude(device, dtype):
    """From the least step of the scales' dtype to its largest number, with either sign and both."""
    least, largest = (2.0**-126, torch.finfo(dtype).max) if dtype == torch.bfloat16 else (2.0**-24, 65504)
    tops = (largest * 2 ** -torch.arange(0, math.log2(largest / least), 0.125, dtype=torch.float64))[:, None, None]
    spans = torch.stack([torch.linspace(low, 1, 32) for low in (-1, -0.9, -0.3, 0)])
    weight = (tops * torch.cat([spans, -spans])).flatten(0, 1).to(dtype)
    packed = aiter_go.quantize_awq(weight.to(device), 32)
    for got, want in zip(packed, aiter_go.quantize_awq(weight, 32), strict=True):
        ref.assert_same(got.cpu(), want)
    weight = weight.double()
    error = (aiter_go.awq_dequantize(*packed).T.cpu() - weight).abs().amax(1)
    step = (weight.amax(1).clamp(min=0) - weight.amin(1).clamp(max=0)) / 15
    assert (error <= 1.2 * step + least / 2).all()


def test_quantize_refuses_fp32_that_fp16_scales_cannot_hold(device):
    weight = torch.full((8, 64), 2e6, device=device)
    weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match="beyond 65504: pass it as bfloat16"):
        aiter_go.quantize_awq(weight, 32)
    restored = aiter_go.awq_dequantize(*aiter_go.quantize_awq(weight.bfloat16(), 32))
    torch.testing.assert_close(restored.T[1:].float(), weight[1:], rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_quantize_marks_only_a_non_finite_group(device, value, dtype):
    weight = ref.random_floats(8, 96, device=device, dtype=dtype)
    weight[5, 40] = value
    restored = aiter_go.awq_dequantize(*aiter_go.quantize_awq(weight, 32))
    assert restored[32:64, 5].isnan().all()
    assert restored.isnan().sum() == 32
