"""Wrong numbers that users of other low-bit kernels have reported, each with the input that showed it."""

import pytest
import torch
from aiter_go.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle

import aiter_go
import reference as ref


def filled(byte, *shape, device):
    return torch.full(shape, byte, dtype=torch.uint8, device=device)


def ones(rows, k, device, scale=127):
    """MXFP4 (codes, scales) whose codes all mean 1."""
    return filled(0x22, rows, k // 2, device=device), filled(scale, rows, k // 32, device=device)


def awq_ones(k, n, groups, device):
    qweight = torch.full((k, n // 8), 0x11111111, dtype=torch.int32, device=device)
    return qweight, torch.ones(groups, n, dtype=torch.float16, device=device), qweight.new_zeros(groups, n // 8)


def assert_all(x, value):
    """Makes no temporary of x's size."""
    assert (x.min().item(), x.max().item()) == (value, value)


def test_scale_stride_when_256_does_not_divide_k(device):
    x = ref.random_floats(33, 192, device=device)
    shuffled = aiter_go.quantize(x, shuffle=True)[1]
    assert shuffled.shape == (256, 8)
    ref.assert_same(shuffled, aiter_go.e8m0_shuffle(aiter_go.quantize(x)[1]))


def test_stale_scale_padding(device):
    (a, a_scale), (b, b_scale) = ones(1, 192, device), ones(16, 192, device)
    assert_all(aiter_go.gemm_a4w4(a, b, ref.e8m0_shuffle(a_scale, 255), ref.e8m0_shuffle(b_scale, 255)), 192)


@pytest.mark.parametrize("m", [31, 32])
def test_split_k_stays_in_bounds(device, m):
    (x, x_scale), (w, w_scale) = ones(m, 8192, device), ones(8192, 8192, device)
    arguments = x, w.view(512, -1), x_scale if m < 32 else x_scale.view(1, -1), w_scale.view(256, -1)
    y = gemm_afp4wfp4_preshuffle(*(ref.strided(t, "contiguous") for t in arguments), config={"NUM_KSPLIT": 4})
    assert y.shape == (m, 8192)
    assert_all(y, 8192)


def test_ties_go_to_even(device):
    x = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -1.25, 0.25 + 2**-25], device=device)
    q, scale = aiter_go.quantize(x)
    assert ref.u8(scale).tolist() == [127]
    assert ref.unpack(q).tolist() == [7, 0, 2, 2, 4, 4, 6, 6, 10, 1]


def test_tiny_inputs_survive(device):
    x = torch.tensor([[2.0**-127] * 32 + [0] * 32], dtype=torch.bfloat16).to(device)
    q, scale = aiter_go.quantize(x)
    assert ref.u8(scale).tolist() == [[0, 0]]
    ref.assert_same(aiter_go.dequantize(q, scale), x)


def test_a_zero_block_gets_no_nan_scale(device):
    weight = torch.full((16, 32), 0.001, device=device)
    weight[0] = 0
    restored = aiter_go.dequantize_nvfp4(*aiter_go.quantize_nvfp4(weight), dtype=torch.float32)
    torch.testing.assert_close(restored, weight, rtol=1e-6, atol=0)


def test_an_e4m3_nan_is_no_number(device):
    a, sfa = filled(0x22, 2, 16, 1, device=device), filled(0x38, 2, 2, 1, device=device)
    sfb = sfa[:1].clone()
    sfa[0, 0, 0] = 0x7F
    out = aiter_go.nvfp4_gemv(a, a[:1], sfa.view(torch.float8_e4m3fn), sfb.view(torch.float8_e4m3fn))
    assert not out[0].isfinite().item()
    assert out[1].item() == 32


@pytest.mark.parametrize(("alpha", "want"), [(2**-10, 256), (1, torch.inf)])
def test_the_sum_is_scaled_before_it_is_narrowed(device, alpha, want):
    (a, a_scale), (b, b_scale) = ones(1, 1024, device, 131), ones(16, 1024, device, 131)
    y = aiter_go.gemm_a4w4(a, b, ref.e8m0_shuffle(a_scale), ref.e8m0_shuffle(b_scale), dtype=torch.float16, alpha=alpha)
    assert_all(y, want)


def test_no_rows_then_one(device):
    w, w_scale = ones(16, 64, device)
    for m in (0, 1):
        q, scale = aiter_go.quantize(torch.ones(m, 64, dtype=torch.bfloat16, device=device))
        assert (q.shape, scale.shape) == ((m, 32), (m, 2))
        y = gemm_afp4wfp4(q, w, scale, w_scale)
        assert y.shape == (m, 16)
    assert_all(y, 64)


def test_a_shard_with_an_odd_group_size(device):
    out = aiter_go.awq_dequantize(*awq_ones(2752, 8, 8, device))
    assert out.shape == (2752, 8)
    assert_all(out, 1)
    with pytest.raises(ValueError, match="scales"):
        aiter_go.awq_dequantize(*awq_ones(2752, 8, 22, device))


def test_split_k_gives_the_same_bits_each_time(device):
    packed = ref.random_awq(512, 8192, 128, device)
    x = ref.random_floats(16, 8192, device=device, dtype=torch.float16)
    first = aiter_go.awq_gemm(x, *packed)
    ref.assert_product(first, x.double(), ref.decode_awq(*packed).T)
    for _ in range(100):
        ref.assert_same(aiter_go.awq_gemm(x, *packed), first)


@pytest.mark.huge
class TestMoreThan2To32Elements:
    """The last row differs from the others, and lies past the reach of a 32-bit index."""

    @pytest.fixture(autouse=True)
    def free_memory(self):
        yield
        torch.cuda.empty_cache()

    @staticmethod
    def assert_rows(x, most, last):
        assert_all(x[:-1], most)
        assert_all(x[-1], last)

    def test_quantize(self, device):
        x = torch.ones(65537, 65536, dtype=torch.bfloat16, device=device)
        x[-1] = 2
        q, scale = aiter_go.quantize(x)
        assert_all(ref.u8(q), 0x66)
        self.assert_rows(ref.u8(scale), 125, 126)

    def test_dequantize(self, device):
        q, scale = ones(65537, 65536, device)
        q[-1], scale[-1] = 0x44, 128
        self.assert_rows(aiter_go.dequantize(q, scale), 1, 4)

    def test_awq_dequantize(self, device):
        qweight, scales, qzeros = awq_ones(65537, 65536, 1, device)
        qweight[-1] = 0x22222222
        self.assert_rows(aiter_go.awq_dequantize(qweight, scales, qzeros), 1, 2)

    def test_gemm_weights(self, device):
        n, k = 65536 + 16, 131072
        (x, x_scale), (w, w_scale) = ones(1, k, device), ones(n, k, device)
        w[-1] = 0x44
        self.assert_rows(gemm_afp4wfp4(x, w, x_scale, w_scale)[0], k, 2 * k)
        w = aiter_go.shuffle_weight(w)
        x = torch.ones(1, k, dtype=torch.bfloat16, device=device)
        self.assert_rows(aiter_go.weight_only_gemm(x, w, aiter_go.e8m0_shuffle(w_scale), shuffled=True)[0], k, 2 * k)

    def test_gemm_result(self, device):
        (x, x_scale), (w, w_scale) = ones(65537, 32, device), ones(65536, 32, device)
        x[-1] = 0x44
        self.assert_rows(gemm_afp4wfp4(x, w, x_scale, w_scale), 32, 64)
