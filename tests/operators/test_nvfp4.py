"""NVFP4: ModelOpt's recipe, decoding, and the batched GEMV."""

import pytest
import torch

import aiter_go
import reference as ref

E4M3 = torch.float8_e4m3fn


def assert_quantizes(x, global_scale=None):
    q, scale, found = aiter_go.quantize_nvfp4(x, global_scale=global_scale)
    assert (q.dtype, scale.dtype) == (torch.float4_e2m1fn_x2, E4M3)
    want_q, want_scale, want_global = ref.quantize_nvfp4(x, global_scale)
    ref.assert_same(found, want_global)
    ref.assert_same(scale, want_scale)
    ref.assert_same(q, want_q)


def every_scale_with_every_code(device):
    """Row r has scale byte r and the codes 0 to 15, four times."""
    q = ref.pack(torch.arange(16, device=device).byte().repeat(256, 4))
    return q, torch.arange(256, device=device).byte()[:, None].repeat(1, 4).view(E4M3)


@pytest.mark.parametrize("layout", ref.LAYOUTS)
def test_quantize_and_dequantize_any_shape(device, layout, trial):
    shape = *ref.pick([(), (1,), (33,), (300,), (3, 5)]), 16 * ref.pick([1, 2, 3, 17, 64])
    x = ref.random_floats(*shape, device=device, dtype=ref.pick(ref.FLOATS), kind=ref.pick(["normal", "heavy"]))
    assert_quantizes(ref.strided(x, layout))

    q, scale, global_scale = ref.quantize_nvfp4(x)
    packed = ref.strided(q, layout), ref.strided(scale.view(E4M3), ref.pick(ref.LAYOUTS))
    want = ref.decode_nvfp4(q, scale, global_scale).float().to(x.dtype)
    ref.assert_same(aiter_go.dequantize_nvfp4(*packed, global_scale, x.dtype), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantize_every_value(device, dtype):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    as_largest = values[:, None] * torch.linspace(-1, 0.9, 16, device=device).to(dtype)
    for x in (values.view(-1, 64), as_largest):
        for global_scale in (None, 1.0, 0.0123):
            assert_quantizes(x, global_scale)


def test_a_given_global_scale_may_be_a_tensor(device):
    x = ref.random_floats(8, 64, device=device)
    for shape in ((), (1,)):
        assert_quantizes(x, torch.full(shape, 0.003, device=device))


def test_zeros_get_scale_one(device):
    q, scale, global_scale = aiter_go.quantize_nvfp4(-torch.zeros(4, 32, device=device))
    assert global_scale.item() == 1
    assert (ref.decode_e4m3(scale) == 1).all()
    assert not ref.u8(q).any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_marks_only_its_block(device, value):
    x = ref.random_floats(4, 48, device=device)
    x[2, 20] = value
    assert_quantizes(x)
    restored = aiter_go.dequantize_nvfp4(*aiter_go.quantize_nvfp4(x))
    assert restored[2, 16:32].isnan().all()
    assert restored.isnan().sum() == 16


@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_every_scale_with_every_code(device, dtype):
    q, scale = every_scale_with_every_code(device)
    w64 = ref.decode_nvfp4(q, scale)
    ref.assert_same(aiter_go.dequantize_nvfp4(q, scale, dtype=dtype), w64.to(dtype))
    for copies in (1, 3):
        x = torch.eye(64, dtype=dtype, device=device).repeat(copies, 1)
        y = aiter_go.weight_only_gemm(x, q, scale)
        torch.testing.assert_close(y.double(), w64.T.repeat(copies, 1), rtol=0, atol=0, equal_nan=True)


def test_global_scale_as_a_number(device):
    x, (q, scale) = ref.random_floats(5, 64, device=device), ref.random_nvfp4(256, 64, device)
    y = aiter_go.weight_only_gemm(x, q, scale, global_scale=0.375)
    ref.assert_product(y, x.double(), ref.decode_nvfp4(q, scale, 0.375))


def posed(m, k, batches, device, b_rows=128):
    """a, b, sfa, sfb as the contest makes them. The rows that pad sfb are NaN."""
    (a, sfa), (b, sfb) = ref.random_nvfp4(batches * m, k, device), ref.random_nvfp4(batches * b_rows, k, device)
    a, b, sfa, sfb = (t.unflatten(0, (batches, -1)).permute(1, 2, 0) for t in (a, b, sfa, sfb))
    ref.u8(sfb)[1:] = 0x7F
    return a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2), sfa, sfb


def assert_gemv(out, a, b, sfa, sfb):
    assert out.shape == (a.shape[0], 1, a.shape[2])
    for batch in range(a.shape[2]):
        a64, b64 = (
            ref.decode_nvfp4(a[..., batch], sfa[..., batch]),
            ref.decode_nvfp4(b[:1, :, batch], sfb[:1, :, batch]),
        )
        ref.assert_product(out[..., batch], a64, b64)


@pytest.mark.parametrize(("m", "k", "batches"), [(128, 256, 1), (384, 7168, 2), (1000, 2048, 4), (1, 16, 1)])
def test_gemv_as_posed(device, m, k, batches):
    arguments = posed(m, k, batches, device)
    out = aiter_go.nvfp4_gemv(*arguments)
    assert out.dtype == torch.float16
    assert_gemv(out, *arguments)
    ref.assert_same(aiter_go.nvfp4_gemv(*arguments), out)


@pytest.mark.parametrize("layout", ["as_posed", "any"])
def test_gemv_any_shape_and_strides(device, layout, trial):
    m, k, batches = ref.pick([1, 7, 33, 130]), 16 * ref.pick([1, 3, 8, 33, 65]), ref.pick([1, 2, 5])
    arguments = posed(m, k, batches, device, b_rows=ref.pick([1, 3]))
    if layout == "any":
        arguments = [ref.strided(tensor, ref.pick(ref.LAYOUTS)) for tensor in arguments]
    blank = torch.full((m, 1, batches), torch.nan, dtype=ref.pick(ref.FLOATS), device=device)
    out = ref.Guarded(blank, ref.pick(ref.LAYOUTS))
    assert aiter_go.nvfp4_gemv(*arguments, out=out.tensor) is out.tensor
    assert_gemv(out.tensor, *arguments)
    out.assert_intact()


@pytest.mark.parametrize("side", ["a", "b"])
def test_gemv_every_scale_with_every_code(device, side):
    """The other operand picks out one code at a time, so each output is one decoded value."""
    q, scale = every_scale_with_every_code(device)
    picks = ref.pack(2 * torch.eye(16, 64, dtype=torch.uint8, device=device))
    ones = torch.full((16, 4), 0x38, dtype=torch.uint8, device=device).view(E4M3)
    (a, sfa), (b, sfb) = ((q, scale), (picks, ones)) if side == "a" else ((picks, ones), (q, scale))
    a, sfa = (t[..., None].expand(-1, -1, len(b)) for t in (a, sfa))
    out = aiter_go.nvfp4_gemv(a, b.T[None], sfa, sfb.T[None])[:, 0].double()
    want = ref.decode_nvfp4(q, scale)[:, :16]
    torch.testing.assert_close(out if side == "a" else out.T, want, rtol=0, atol=0, equal_nan=True)
