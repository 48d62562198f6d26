"""Batches of MXFP4 products, and FP8 activations."""

import pytest
import torch

import reference as ref
from aiter_go.ops.triton.gemm.basic.gemm_a8wfp4 import gemm_a8wfp4
from aiter_go.ops.triton.gemm.batched.batched_gemm_a16wfp4 import batched_gemm_a16wfp4
from aiter_go.ops.triton.gemm.batched.batched_gemm_afp4wfp4 import batched_gemm_afp4wfp4

E4M3 = torch.float8_e4m3fn
BATCHES = [(1, 1, 1, 32), (3, 1, 130, 1024), (5, 7, 33, 70), (16, 20, 512, 128), (2, 3, 5, 6)]
FP8_SHAPES = [(1, 256, 2048), (4, 130, 128), (33, 64, 2880), (300, 1024, 512), (3, 5, 14)]
# Large enough for tensor maps, with whole and with ragged tiles. The last two are prepared during the product.
LARGE_BATCHES = [(8, 1024, 1024, 1024), (7, 1000, 1064, 512), (5, 1000, 2304, 5632), (24, 250, 2048, 512)]
LARGE_FP8_SHAPES = [(4096, 4096, 1024), (2001, 4104, 512)]


def on_each_device(shapes, large_shapes):
    on_cuda = [pytest.param("cuda", shape, marks=pytest.mark.cuda) for shape in shapes + large_shapes]
    return pytest.mark.parametrize(("device", "shape"), [("cpu", shape) for shape in shapes] + on_cuda, ids=str)


def batch(b, m, n, k, device):
    x, w = (ref.random_floats(b, rows, k, device=device) for rows in (m, n))
    return x, ref.quantize_mxfp4(x), ref.quantize_mxfp4(w)


def assert_batches(y, x, w):
    for one, x64, w64 in zip(y, ref.decode_mxfp4(*x), ref.decode_mxfp4(*w), strict=True):
        ref.assert_product(one, x64, w64)


@on_each_device(BATCHES, LARGE_BATCHES)
def test_each_batch_is_its_own_product(device, shape):
    x, (q, scale), w = batch(*shape, device)
    y = batched_gemm_afp4wfp4(q, w[0], scale, w[1])
    assert_batches(y, (q, scale), w)
    ref.assert_same(batched_gemm_a16wfp4(x, *w), y)
    rows_first = batched_gemm_a16wfp4(x.transpose(0, 1).contiguous().transpose(0, 1), *w, transpose_bm=True)
    assert rows_first.is_contiguous()
    ref.assert_same(rows_first.transpose(0, 1), y)


def test_batches_that_start_anywhere_or_share_their_weights(device):
    x, packed, (w, w_scale) = batch(3, 9, 64, 256, device)
    apart = torch.full((3, 9 * 256 + 1), torch.nan, dtype=x.dtype, device=device)[:, 1:].view(x.shape).copy_(x)
    assert_batches(batched_gemm_a16wfp4(apart, w, w_scale), packed, (w, w_scale))
    apart = torch.full((3, 9 * 256 + 1), torch.nan, dtype=x.dtype, device=device)[:, :-1].view(x.shape).copy_(x)
    shared = w[:1].expand_as(w), w_scale[:1].expand_as(w_scale)
    assert_batches(batched_gemm_a16wfp4(apart, *shared), packed, shared)
    assert_batches(batched_gemm_a16wfp4(x, w.mT.contiguous().mT, w_scale), packed, (w, w_scale))


def test_batches_of_nothing(device):
    for shape in (0, 2, 3, 32), (2, 0, 3, 32), (2, 3, 0, 32), (2, 3, 4, 0):
        b, m, n, k = shape
        x = torch.ones(b, m, k, device=device)
        w, scale = (torch.ones(b, n, cols, dtype=torch.uint8, device=device) for cols in (k // 2, k // 32))
        ref.assert_same(batched_gemm_a16wfp4(x, w, scale), x.new_zeros(b, m, n).bfloat16())


def test_the_gradient_of_a_batch_goes_straight_through(device):
    x, _, w = batch(2, 3, 8, 64, device)
    grad = torch.randn(3, 2, 8, device=device)
    x = x.float().requires_grad_()
    batched_gemm_a16wfp4(x, *w, torch.float32, transpose_bm=True).backward(grad)
    torch.testing.assert_close(x.grad, torch.einsum("mbn,bnk->bmk", grad, ref.decode_mxfp4(*w).float()))


def test_batches_must_agree():
    x, _, (w, scale) = batch(2, 3, 8, 64, "cpu")
    with pytest.raises(ValueError, match=r"w has shape \[1, 8, 32\], expected \[2, 8, 32\]"):
        batched_gemm_a16wfp4(x, w[:1], scale[:1])
    with pytest.raises(ValueError, match=r"y has shape \[2, 3, 8\], expected \[3, 2, 8\]"):
        batched_gemm_a16wfp4(x, w, scale, y=torch.empty(2, 3, 8), transpose_bm=True)


@on_each_device(FP8_SHAPES, LARGE_FP8_SHAPES)
def test_fp8_activations(device, shape):
    m, n, k = shape
    x = (ref.random_floats(m, k, device=device) * 40).to(E4M3)
    factors, w = (
        torch.rand(m, 3, device=device)[:, 1] + 0.01,
        ref.quantize_mxfp4(ref.random_floats(n, k, device=device)),
    )
    y = gemm_a8wfp4(x, w[0], None, factors[:, None], w[1])
    ref.assert_product(y, x.double() * factors.double()[:, None], ref.decode_mxfp4(*w))
    ref.assert_same(gemm_a8wfp4(x.T.contiguous().T, w[0], torch.empty_like(y), factors, w[1]), y)


@pytest.mark.parametrize("k", [64, 66], ids=["whole blocks", "ragged"])
def test_every_fp8_byte_is_decoded_exactly(device, k):
    values = torch.arange(256, device=device).to(torch.uint8)
    x = torch.zeros(256, k, dtype=torch.uint8, device=device)
    x[torch.arange(256), torch.arange(256) % k] = values
    w, scale = ref.quantize_mxfp4(torch.ones(4, k, device=device))
    y = gemm_a8wfp4(x.view(E4M3), w, None, torch.ones(256, 1, device=device), scale, torch.float32)
    torch.testing.assert_close(y[:, 0], values.view(E4M3).float(), rtol=0, atol=0, equal_nan=True)
