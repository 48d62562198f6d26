"""MXFP4 quantizing, decoding and shuffling, bit for bit."""

import pytest
import torch

import aiter_go
import reference as ref
from aiter_go.utility import fp4_utils

HALVES = (torch.bfloat16, torch.float16)


def assert_quantizes(x, rounding="even"):
    want_q, want_scale = ref.quantize_mxfp4(x, rounding)
    for shuffle in (False, True):
        q, scale = aiter_go.quantize(x, rounding=rounding, shuffle=shuffle)
        assert (q.dtype, scale.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
        assert q.device == scale.device == x.device
        ref.assert_same(scale, ref.e8m0_shuffle(want_scale[None].flatten(0, -2)) if shuffle else want_scale)
        ref.assert_same(q, want_q)


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).short().view(dtype)


def with_neighbours(x):
    return torch.stack([ref.bits(x) + step for step in (-1, 0, 1)], -1).view(x.dtype).flatten(-2)


@pytest.mark.parametrize("rounding", ref.ROUNDINGS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_as_the_largest_of_its_block(device, dtype, rounding):
    values = every_value(dtype, device)
    x = torch.stack([values, (values.float() * -0.3).to(dtype)], -1)
    assert_quantizes(x, rounding)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_below_a_larger_one(device, dtype):
    values = every_value(dtype, device).view(-1, 16)
    for factor in (1, 2, 4, 8, 16, 32):
        larger = (values.float().abs().amax(-1, keepdim=True) * factor).clamp(max=torch.finfo(dtype).max)
        assert_quantizes(torch.cat([values, larger.to(dtype).expand(-1, 16)], -1).view(-1, 512))


@pytest.mark.parametrize("rounding", ref.ROUNDINGS)
def test_fp32_at_each_threshold_of_the_scale(device, rounding):
    powers = torch.tensor([2.0**e for e in range(-148, 128)], dtype=torch.float64)
    largest = with_neighbours((powers[:, None] * torch.tensor([1, 1.5, 1.75])).float()).view(-1, 1)
    assert_quantizes((largest * torch.linspace(-1, 0.9, 32)).to(device), rounding)


def test_fp32_at_each_tie_and_scale(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], dtype=torch.float64)
    x = with_neighbours((ref.decode_e8m0(torch.arange(253).byte())[:, None] * ties).float())
    assert_quantizes(torch.cat([x, -x]).to(device))


@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_marks_only_its_block(device, dtype, value):
    x = ref.random_floats(32, 96, device=device, dtype=dtype)
    x[:, 32:64].diagonal().fill_(value)
    assert_quantizes(x)
    restored = aiter_go.dequantize(*aiter_go.quantize(x))
    assert restored[:, 32:64].isnan().all()
    assert restored.isnan().sum() == 32 * 32


@pytest.mark.cuda
@pytest.mark.parametrize(("k", "dtype"), [(520, torch.bfloat16), (2890, torch.float16), (4096, torch.float32)], ids=str)
def test_inputs_so_large_that_a_thread_takes_several_octets(k, dtype):
    assert_quantizes(ref.random_floats(2**22 // k + 3, k, device="cuda", dtype=dtype, kind="heavy"))


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_any_shape_and_layout(device, layout, trial):
    leading = ref.pick([(), (1,), (7,), (33,), (257,), (3, 5), (2, 3, 11)])
    k = ref.pick([2, 6, 30, 32, 34, 96, 104, 256, 258, 1056])
    x = ref.random_floats(*leading, k, device=device, dtype=ref.pick(ref.FLOATS), kind="heavy")
    guarded = ref.Guarded(x, layout)
    assert_quantizes(guarded.tensor, ref.pick(ref.ROUNDINGS))
    guarded.assert_unchanged()

    q, scale = ref.quantize_mxfp4(x)
    restored = aiter_go.dequantize(ref.strided(q, layout), ref.strided(scale, ref.pick(ref.LAYOUTS)), x.dtype)
    ref.assert_same(restored, ref.decode_mxfp4(q, scale).to(x.dtype))


def test_many_rows_and_long_rows(device):
    assert_quantizes(ref.random_floats(70001, 32, device=device))
    assert_quantizes(ref.random_floats(3, 2**18 + 64, device=device))


def test_repeated_rows_and_columns(device):
    assert_quantizes(ref.random_floats(1, 64, device=device).expand(40, 64))
    assert_quantizes(ref.random_floats(40, 1, device=device).expand(40, 64))


@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_dequantize_every_byte_with_every_scale(device, dtype):
    every_byte = torch.arange(256, device=device).byte()
    q, scale = every_byte.repeat(256, 1), every_byte[:, None].repeat(1, 16)
    want = ref.decode_mxfp4(q, scale).to(dtype)
    ref.assert_same(aiter_go.dequantize(q, scale, dtype), want)
    ref.assert_same(aiter_go.dequantize(q.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu), dtype), want)


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_codes_and_scales_alone(device, layout):
    every_byte = ref.strided(torch.arange(256, device=device).byte().view(2, 8, 16), layout)
    ref.assert_same(fp4_utils.mxfp4_to_f32(every_byte), ref.decode_e2m1(every_byte).float())
    ref.assert_same(fp4_utils.e8m0_to_f32(every_byte), ref.decode_e8m0(every_byte).float())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_every_value_without_scales(device, dtype):
    x = every_value(dtype, device)
    x = x[~x.isnan()]
    q = fp4_utils.f32_to_mxfp4(x)
    assert q.dtype == torch.float4_e2m1fn_x2
    ref.assert_same(q, ref.pack(ref.e2m1_codes(x.double(), x.signbit())))


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_scale_shuffle(device, layout, trial):
    rows, cols = ref.pick([1, 15, 32, 33, 256, 257, 600]), ref.pick([1, 3, 8, 9, 16, 90])
    dtype = ref.pick([torch.uint8, torch.float8_e8m0fnu])
    scale = ref.random_bytes(rows, cols, device=device).view(dtype)
    shuffled = aiter_go.e8m0_shuffle(ref.strided(scale, layout))
    assert shuffled.dtype == dtype
    ref.assert_same(shuffled, ref.e8m0_shuffle(scale))
    as_vllm_pads = ref.e8m0_shuffle(scale, padding=255, row_multiple=32)
    ref.assert_same(aiter_go.e8m0_unshuffle(ref.strided(as_vllm_pads, layout), rows, cols), scale)


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_weight_shuffle(device, layout, trial):
    tile = ref.pick([(16, 16), (32, 16), (32, 32)])
    shape = *ref.pick([(), (3,), (2, 3)]), tile[0] * ref.pick([1, 2, 5]), 16 * ref.pick([1, 2, 3, 17])
    dtype = ref.pick([torch.uint8, torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.int16, torch.int32])
    x = ref.random_bytes(*shape, device=device).view(dtype)
    shuffled = aiter_go.shuffle_weight(ref.strided(x, layout), tile)
    assert shuffled.dtype == dtype
    assert shuffled.is_shuffled
    ref.assert_same(shuffled, ref.shuffle_weight(x, tile))
    ref.assert_same(aiter_go.unshuffle_weight(ref.strided(shuffled, layout), tile), x)
