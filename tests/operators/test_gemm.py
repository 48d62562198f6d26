"""Every GEMM against the float64 product of its decoded operands."""

import pytest
import torch
from aiter_go.ops.triton.gemm_a16wfp4 import gemm_a16wfp4, gemm_a16wfp4_preshuffle

import aiter_go
import products
import reference as ref
from products import BY_NAME

# Most tests share one layer, as a GPU may compile kernels for each.
M, N, K = 19, 80, 768

each_mxfp4 = products.each(lambda product: product.format == "mxfp4")
each_w4a4 = products.each(lambda product: product.activations != "dense")
each_weight_only = products.each(lambda product: product.activations == "dense")


@products.each()
@pytest.mark.parametrize("m", [1, M, 150])
def test_random_data(device, product, m):
    for kind in ("normal", "heavy", "positive"):
        arguments, x64, w64 = product.random(m, N, K, device, kind=kind)
        y = product.function(*arguments)
        assert (y.dtype, y.device.type) == (torch.bfloat16, device)
        assert y.is_contiguous()
        ref.assert_product(y, x64, w64, hostile=kind == "positive")
        ref.assert_same(product.function(*arguments), y)
        if kind == "normal":
            assert torch.allclose(y, (x64 @ w64.T).bfloat16(), rtol=1e-2, atol=1e-2)


@each_w4a4
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_result_dtypes(device, product, dtype):
    for kind in ("normal", "heavy"):
        arguments, x64, w64 = product.random(M, N, K, device, dtype, kind)
        y = product.function(*arguments, dtype=dtype)
        assert y.dtype == dtype
        ref.assert_product(y, x64, w64)


@products.each(lambda product: product.activations == "dense" and product.format != "awq")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_weight_only_activations_keep_all_their_bits(device, product, dtype):
    for kind in ("normal", "heavy"):
        arguments, x64, w64 = product.random(M, N, K, device, dtype, kind)
        y = product.function(*arguments)
        assert y.dtype == dtype
        ref.assert_product(y, x64, w64)


@products.each(lambda product: product.name in ("a4w4", "a16wfp4", "mxfp4", "nvfp4"))
@pytest.mark.parametrize("m", [2, 130])
def test_long_sums_built_to_hurt(device, product, m):
    """In fp32, where no final rounding hides a narrow sum."""
    options = {} if product.activations == "dense" else {"dtype": torch.float32}
    x, w = (ref.random_floats(rows, 8192, device=device, dtype=torch.float32, kind="positive") for rows in (m, 32))
    for huge in (1, 2**6, 2**10):  # all positive, then one huge product ahead of many small ones
        x[:, 0], w[:, 0] = huge, huge
        arguments, x64, w64 = product.operands(x, w)
        ref.assert_product(product.function(*arguments, **options), x64, w64, hostile=True)


@products.each()
def test_any_shape_and_strides(device, product, trial):
    m = ref.pick([1, 2, 7, 16, 17, 31, 32, 33, 65, 129, 257])
    n = ref.round_up(ref.pick([1, 7, 17, 33, 63, 130, 271]), product.n_multiple)
    k = ref.round_up(ref.pick([2, 30, 34, 96, 130, 192, 320, 514, 1120, 2080]), product.k_multiple)
    dtype, kind = ref.pick([torch.bfloat16, torch.float16]), ref.pick(["normal", "heavy"])
    x, w = (ref.random_floats(rows, k, device=device, dtype=dtype, kind=kind) for rows in (m, n))
    arguments, x64, w64 = product.operands(x, w, row_multiple=ref.pick([32, 256]))
    guarded = [ref.Guarded(tensor, ref.pick(("contiguous",) * 4 + ref.LAYOUTS)) for tensor in arguments]
    ref.assert_product(product.function(*(each.tensor for each in guarded)), x64, w64)
    for each in guarded:
        each.assert_unchanged()


@products.each()
def test_each_argument_in_each_layout(device, product):
    arguments, x64, w64 = product.random(M, N, K, device)
    for layout in ref.LAYOUTS:
        for i, tensor in enumerate(arguments):
            y = product.function(*arguments[:i], ref.strided(tensor, layout), *arguments[i + 1 :])
            ref.assert_product(y, x64, w64)


@products.each(lambda product: product.name == "a4w4" or product.activations != "packed")
def test_leading_axes(device, product):
    w = ref.random_floats(N, K, device=device)
    for leading, layout in (((2, 9), "contiguous"), ((2, 9), "row_gaps"), ((3, 2, 3), "column_major")):
        (x, *rest), x64, w64 = product.operands(ref.random_floats(*leading, K, device=device), w)
        ref.assert_product(product.function(ref.strided(x, layout), *rest), x64, w64)


@each_weight_only
def test_a_vector_and_repeated_rows(device, product):
    (x, *rest), x64, w64 = product.random(1, N, K, device)
    ref.assert_product(product.function(x[0], *rest), x64[0], w64)
    ref.assert_product(product.function(x.expand(M, K), *rest), x64.expand(M, K), w64)


@products.each(lambda product: product.activations == "packed")
def test_typed_and_untyped_bytes_mix(device, product):
    arguments, _, _ = product.random(M, N, K, device)
    want = product.function(*arguments)
    for i, dtype in enumerate([torch.float4_e2m1fn_x2] * 2 + [torch.float8_e8m0fnu] * 2):
        arguments[i] = arguments[i].view(dtype)
        ref.assert_same(product.function(*arguments), want)


@products.each()
def test_no_rows(device, product):
    (x, *rest), _, _ = product.random(1, N, K, device)
    if product.activations == "packed" and len(rest[1]) == 1:
        rest[1] = rest[1][:0]
    assert product.function(x[:0], *rest).shape == (0, N)


@products.each()
def test_weights_changed_in_place_are_read_again(device, product):
    first, x64, w64 = product.random(M, N, K, device)
    ref.assert_product(product.function(*first), x64, w64)
    second, x64, w64 = product.random(M, N, K, device)
    for old, new in zip(first, second, strict=True):
        ref.bits(old).copy_(ref.bits(new))
    ref.assert_product(product.function(*first), x64, w64)


@each_mxfp4
@pytest.mark.parametrize("m", [M, 150])
def test_scales_over_the_whole_range(device, product, m):
    """Each block's two scales cancel, up to a factor of 4."""
    (xq, x_scale), (wq, w_scale) = ref.random_mxfp4(m, K, device, 0, 2), ref.random_mxfp4(N, K, device, 0, 2)
    exponents = torch.linspace(2, 250, K // 32)[torch.randperm(K // 32)].byte().to(device)
    arguments, x64, w64 = product.operands((xq, x_scale + exponents), (wq, w_scale + (252 - exponents)))
    ref.assert_product(product.function(*arguments), x64, w64)


@each_mxfp4
@pytest.mark.parametrize("m", [M, 150])
def test_the_least_scale_times_the_greatest(device, product, m):
    """2^-127 * 2^127, either way round, with codes 0, 1 and -1."""
    xq, wq = (ref.random_bytes(rows, K // 2, device=device) & 0xAA for rows in (m, N))
    x_scale = ref.random_bytes(1, K // 32, device=device, high=1) * 254
    arguments, x64, w64 = product.operands((xq, x_scale.repeat(m, 1)), (wq, (254 - x_scale).repeat(N, 1)))
    assert torch.equal(product.function(*arguments), (x64 @ w64.T).bfloat16())


@products.each(lambda product: product.activations == "dense" and product.format == "mxfp4")
@pytest.mark.parametrize(("x_exponent", "w_exponent"), [(-18, 20), (12, -28)])
def test_weights_outside_the_range_of_fp16_activations(device, product, x_exponent, w_exponent):
    x = ref.random_floats(M, K, device=device, dtype=torch.float16) * 2.0**x_exponent
    arguments, x64, w64 = product.operands(x, ref.random_mxfp4(N, K, device, 126 + w_exponent, 128 + w_exponent))
    ref.assert_product(product.function(*arguments), x64, w64)


@each_mxfp4
@pytest.mark.parametrize("m", [M, 150])
def test_a_nan_scale_spoils_exactly_its_outputs(device, product, m):
    (xq, x_scale), (wq, w_scale) = ref.random_mxfp4(m, K, device), ref.random_mxfp4(N, K, device)
    x_scale[3, 0] = x_scale[-1, -1] = w_scale[0, 5] = w_scale[-1, -1] = 255
    xq[3, :16] = wq[0, 80:96] = 0  # as the quantizer writes such a block
    arguments, x64, w64 = product.operands((xq, x_scale), (wq, w_scale))
    y = product.function(*arguments)
    assert y.isfinite().sum() == (m - 2) * (N - 2)
    ref.assert_product(y, x64, w64)


@products.each(lambda product: product.activations != "packed")
def test_a_non_finite_activation_spoils_exactly_its_row(device, product):
    x = ref.random_floats(M, K, device=device)
    x[0, -1], x[7, 100] = torch.inf, torch.nan
    arguments, x64, w64 = product.operands(x, ref.random_floats(N, K, device=device))
    ref.assert_product(product.function(*arguments), x64, w64)


@pytest.mark.parametrize(("m", "n", "k"), [(1, N, K), (M, N, K), (150, N, K), (4, 48, 96), (8, 32, 8192)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_quantizing_on_the_way_gives_the_bits_of_two_calls(device, m, n, k, dtype):
    x = ref.random_floats(m, k, device=device, dtype=dtype, kind="heavy")
    w, w_scale = ref.random_mxfp4(n, k, device, 117, 137)
    shuffled, shuffled_scale = ref.shuffle_weight(w), ref.e8m0_shuffle(w_scale)
    q, scale = aiter_go.quantize(x, shuffle=True)
    ref.assert_same(
        gemm_a16wfp4_preshuffle(x, shuffled.view(n // 16, -1), shuffled_scale.view(8, -1), dtype=dtype),
        aiter_go.gemm_a4w4(q, shuffled, scale, shuffled_scale, dtype=dtype),
    )
    ref.assert_same(
        gemm_a16wfp4(x, w, w_scale, dtype=dtype),
        aiter_go.gemm_a4w4(q, w, scale, shuffled_scale, dtype=dtype, bpreshuffle=False),
    )


@each_w4a4
def test_outputs_are_written_in_place_and_nowhere_else(device, product):
    n = ref.round_up(N - 3, product.n_multiple)
    arguments, x64, w64 = product.random(M, n, K, device)
    for layout, dtype in zip(ref.LAYOUTS, ref.FLOATS * 3, strict=False):
        out = ref.Guarded(torch.full((M + 13, n), torch.nan, dtype=dtype, device=device), layout)
        assert product.function(*arguments, **{product.out: out.tensor}) is out.tensor
        ref.assert_product(out.tensor[:M], x64, w64)
        assert out.tensor[M:].isnan().all()
        out.assert_intact()


@pytest.mark.parametrize("m", [M, 150])
@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_alpha_beta_and_bias(device, m, dtype):
    arguments, x64, w64 = BY_NAME["a4w4"].random(m, N, K, device)
    ref.assert_product(aiter_go.gemm_a4w4(*arguments, dtype=dtype, alpha=-0.3), x64, w64, alpha=-0.3)
    for shape, bias_dtype, layout in (
        ((N,), torch.float32, "element_gaps"),
        ((1, N), dtype, "misaligned"),
        ((m, N), torch.float32, "contiguous"),
        ((m, N), torch.bfloat16, "column_major"),
    ):
        bias = ref.strided(30 * ref.random_floats(*shape, device=device, dtype=bias_dtype), layout)
        y = aiter_go.gemm_a4w4(*arguments, bias, dtype, 0.75, -1.5)
        ref.assert_product(y, x64, w64, alpha=0.75, addend=-1.5 * bias.double())


def test_bias_is_not_read_when_beta_is_zero(device):
    arguments, _, _ = BY_NAME["a4w4"].random(M, N, K, device)
    want = aiter_go.gemm_a4w4(*arguments)
    for bias in (torch.full((M, N), torch.nan, device=device), torch.empty(3, 5, 7, dtype=torch.int8)):
        ref.assert_same(aiter_go.gemm_a4w4(*arguments, bias), want)


def test_fp16_results_underflow_gradually_and_overflow(device):
    arguments, x64, w64 = BY_NAME["a4w4"].random(M, N, K, device)
    for alpha in (2.0**-24, 2.0**11):
        y = aiter_go.gemm_a4w4(*arguments, dtype=torch.float16, alpha=alpha)
        ref.assert_product(y, x64, w64, alpha=alpha)
    assert y.isinf().any()


@pytest.mark.parametrize(("m", "k"), [(M, K), (150, K), (2, 8192)])
def test_atomic_add(device, m, k):
    arguments, x64, w64 = BY_NAME["a16wfp4"].random(m, N, k, device)
    ref.assert_product(gemm_a16wfp4(*arguments, atomic_add=True), x64, w64)
    for dtype, layout in ((torch.float32, "contiguous"), (torch.bfloat16, "odd_row_gaps")):
        before = 30 * ref.random_floats(m + 1, N, device=device, dtype=dtype)
        y = ref.Guarded(before, layout)
        assert gemm_a16wfp4(*arguments, atomic_add=True, y=y.tensor) is y.tensor
        ref.assert_product(y.tensor[:m], x64, w64, addend=before[:m])
        ref.assert_same(y.tensor[m], before[m])
        y.assert_intact()


@each_weight_only
def test_weight_only_bias(device, product):
    arguments, x64, w64 = product.random(M, N, K, device)
    bias = 30 * ref.random_floats(N, device=device)
    ref.assert_product(product.function(*arguments, bias=bias), x64, w64, addend=bias)


@each_w4a4
def test_fp8_precision_stays_close_on_normal_data(device, product):
    arguments, x64, w64 = product.random(150, N, K, device)
    want = x64 @ w64.T
    assert (product.function(*arguments, precision="fp8") - want).norm() < 0.01 * want.norm()


@pytest.mark.parametrize("kind", ["a16wfp4", "afp4wfp4"])
@pytest.mark.parametrize("k", [96, 512])
def test_plain_scales_of_weights_may_keep_the_padding_of_a_shuffle(kind, k, device):
    product = BY_NAME[kind]
    (*others, scale), x64, w64 = product.random(5, 48, k, device)
    padded = torch.nn.functional.pad(scale, (0, -scale.shape[1] % 8, 0, 256 - len(scale)), value=255)
    ref.assert_product(product.function(*others, padded), x64, w64)
