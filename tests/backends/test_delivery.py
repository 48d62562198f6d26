"""How Hopper's GEMM moves its data: tensor maps, results sent through the ring, and preparing during the product."""

import pytest
import torch

import aiter_go
import reference as ref
from aiter_go import _plans
from products import BY_NAME

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
    ),
]

WIDE = "wgmma prepared tile=256x128 warps=8x1 split=1 persm=1"
STREAM_K = "wgmma stream-k tile=128x128 warps=8x1 split=1 persm=1"
FOUR_ROWS = "wgmma prepared tile=96x256 warps=8x1 split=1 persm=1"
NARROW = "wgmma prepared tile=80x64 warps=4x1 split=1 persm=1"
SPLIT = "wgmma prepared tile=64x128 warps=4x1 split=2 persm=2"
FP8 = "wgmma-fp8 prepared tile=256x128 warps=8x1 split=1 persm=1"
IN_ORDER = [
    f"wgmma in-order tile={tokens}x128 warps=8x1 split={split} persm=1" for tokens, split in [(256, 1), (176, 3)]
]
EXACT = [WIDE, STREAM_K, FOUR_ROWS, NARROW, SPLIT]

# More than three waves of tiles, ragged on both sides.
M, N = 2900, 4896


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def misaligned(tensor):
    """The same values at an address that no tensor map takes."""
    buffer = torch.empty(tensor.nbytes + 4, dtype=torch.uint8, device="cuda")
    return buffer[4:].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def test_plan_says_how_data_moves():
    with _plans.forced(WIDE):
        assert _plans.describe(M, N, 512).endswith(" loads=tma stores=tma overlapped")
        assert _plans.describe(M, N, 544, shuffled=False).endswith(" loads=threads stores=threads")
    with _plans.forced(SPLIT):
        assert _plans.describe(M, N, 512).endswith(" loads=tma stores=threads")


@pytest.mark.parametrize("tiling", EXACT)
@pytest.mark.parametrize(
    ("kind", "scale_argument", "k"),
    [("a16wfp4_preshuffle", 2, 1184), ("afp4wfp4", 3, 5632), ("nvfp4", 2, 1280), ("nvfp4_shuffled", 2, 256)],
)
def test_tensor_maps_give_the_bits_of_the_threads(tiling, kind, scale_argument, k):
    product = BY_NAME[kind]
    arguments, x64, w64 = product.operands(randn(M, k), randn(N, k))
    with _plans.forced(tiling):
        y = product.function(*arguments)
        ref.assert_product(y, x64, w64)
        arguments[scale_argument] = misaligned(arguments[scale_argument])
        ref.assert_same(product.function(*arguments), y)


@pytest.mark.parametrize("tiling", EXACT)
def test_awq_through_tensor_maps(tiling):
    k, bias = 1152, randn(N, dtype=torch.float16)
    for group in (128, 384):
        x, awq = randn(M, k, dtype=torch.float16), ref.random_awq(N, k, group, "cuda")
        with _plans.forced(tiling):
            assert "loads=tma" in _plans.describe(M, N, k, format="awq", group_size=group, dtype=x.dtype)
            y = aiter_go.awq_gemm(x, *awq, bias=bias)
            ref.assert_same(aiter_go.awq_gemm(misaligned(x), *awq, bias=bias), y)  # through the pre-pass
        ref.assert_product(y, x.double(), ref.decode_awq(*awq).T, addend=bias)


@pytest.mark.parametrize("tiling", [WIDE, FOUR_ROWS, NARROW, SPLIT])
@pytest.mark.parametrize("m", [1, 77, 300])
def test_awq_loads_a_view_as_it_lies(tiling, m):
    n, k = 352, 640
    around = torch.full((m + 2, k + 16), torch.nan, dtype=torch.float16, device="cuda")
    x, awq = around[1:-1, 8:-8].normal_(), ref.random_awq(n, k, 128, "cuda")
    with _plans.forced(tiling):
        plan = _plans.describe(m, n, k, format="awq", dtype=x.dtype)
        y = aiter_go.awq_gemm(x, *awq)
    assert " scratch=0 " in plan and plan.endswith(" direct")
    ref.assert_product(y, x.double(), ref.decode_awq(*awq).T)


@pytest.mark.parametrize("tiling", IN_ORDER)
@pytest.mark.parametrize(
    ("kind", "dtype", "k"),
    [("mxfp4_shuffled", torch.bfloat16, 1184), ("mxfp4", torch.bfloat16, 1536), ("nvfp4", torch.float16, 1280)],
)
def test_fp4_in_order_gives_the_same_bits_with_and_without_a_pre_pass(tiling, kind, dtype, k):
    product, w = BY_NAME[kind], randn(N, k)
    w[::50, 200:232] *= 100  # scales that take the second multiply
    (x, q, scale, *rest), x64, w64 = product.operands(randn(M, k, dtype=dtype), w)
    options = {"format": product.format, "activations": "float", "shuffled": product.shuffles_weights, "dtype": dtype}
    with _plans.forced(tiling):
        assert _plans.describe(M, N, k, **options).endswith(" direct")
        y = product.function(x, q, scale, *rest)
        ref.assert_product(y, x64, w64)
        ref.assert_same(product.function(misaligned(x), q, scale, *rest), y)
        ref.assert_same(product.function(x, q, misaligned(scale), *rest), y)


@pytest.mark.parametrize("tiling", [WIDE, FOUR_ROWS, NARROW, FP8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_results_stay_inside_a_view(tiling, dtype):
    """With one stage in a tile, the ring holds the results of several tiles at once."""
    options = {"bias": randn(N, dtype=dtype), "alpha": 0.5, "beta": 2.0, "precision": "fp8", "dtype": dtype}
    for k in (96, 1184):
        arguments, x64, w64 = BY_NAME["a4w4"].operands(randn(M, k), randn(N, k))
        outs = []
        for margin in (8, 2):  # only the first suits a tensor map
            buffer = torch.full((M + 2, N + 2 * margin), 7, dtype=dtype, device="cuda")
            out = buffer[1:-1, margin:-margin]
            with _plans.forced(tiling):
                aiter_go.gemm_a4w4(*arguments, out=out, **options)
            outs.append(out.clone())
            out.fill_(7)
            assert (buffer == 7).all()
        ref.assert_same(*outs)
        if tiling != FP8:
            ref.assert_product(outs[0], x64, w64, alpha=0.5, addend=2 * options["bias"])


@pytest.mark.parametrize("tiling", [WIDE, STREAM_K])
@pytest.mark.parametrize("k", [1184, 5280])
def test_overlapped_calls_never_read_what_an_earlier_one_prepared(tiling, k):
    """Two streams contend for the SMs, so some CTAs start late, and each call gets the scratch of the one before.

    With the longer K, even the first tiles depend on what is prepared during the product.
    """
    product = BY_NAME["a16wfp4_preshuffle"]
    xs = [randn(M, k) for _ in range(3)]
    (_, *weights), _, _ = product.operands(xs[0], randn(N, k))
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    with _plans.forced(tiling):
        wanted = [product.function(ref.strided(x, "column_major"), *weights) for x in xs]  # not overlapped
        torch.cuda.synchronize()
        results = []
        for i in range(30):
            with torch.cuda.stream(streams[i % 2]):
                results.append(product.function(xs[i % 3], *weights))
    torch.cuda.synchronize()
    for i, y in enumerate(results):
        ref.assert_same(y, wanted[i % 3])
