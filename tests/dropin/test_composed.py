"""The numbers of the aiter functions that are made of other operators."""

import pytest
import torch

import aiter_go
import reference as ref
from aiter_go.fused_moe import moe_sorting
from aiter_go.ops import shuffle, triton
from aiter_go.ops.triton import quant
from aiter_go.ops.triton.utils.shuffle import shuffle_scale_gemm, unshuffle_scale_gemm
from aiter_go.utility.fp4_utils import moe_mxfp4_sort
from products import BY_NAME


def assert_bytes(got, want):
    for one, other in zip(got, want, strict=True):
        ref.assert_same(ref.u8(one), ref.u8(other))


def test_quant_mxfp4_hip(device):
    x = ref.random_floats(64, 256, device=device)
    for mode, rounding in enumerate(["floor", "rceil", "even", "ceil"]):
        assert_bytes(aiter_go.quant_mxfp4_hip(x, round_mode=mode), ref.quantize_mxfp4(x, rounding))
    q, scale = ref.quantize_mxfp4(x, "rceil")
    got = aiter_go.quant_mxfp4_hip(x, e8m0_shuffle=True, shuffle_weight=True)
    assert_bytes(got, (ref.shuffle_weight(q), ref.e8m0_shuffle(scale)))
    got = aiter_go.quant_mxfp4_hip(x, a16w4_shuffle=True, gate_up=True, shuffle_weight=True)
    assert_bytes(got, (shuffle.shuffle_weight_a16w4(q[None], 16, True)[0], shuffle.shuffle_scale_a16w4(scale, 1, True)))
    for options in {"shuffle_weight": True}, {"e8m0_shuffle": True, "a16w4_shuffle": True}, {"round_mode": 4}:
        with pytest.raises(ValueError, match=next(iter(options))):
            aiter_go.quant_mxfp4_hip(x, **options)


def test_dynamic_nvfp4_quant(device):
    x = torch.zeros(4, 20, device=device)
    x[0, :4] = torch.tensor(
        [6.3, 2.6, -1.05, 0.3]
    )  # 2.6 is below 2.5 times the true scale, but not times the rounded one
    x[0, 16], x[2, 0], x[3, 0] = -3, torch.inf, 6000
    q, scale = quant.dynamic_nvfp4_quant(x)
    assert q.shape == (4, 10) and scale.dtype == torch.float8_e4m3fn
    assert ref.decode_e2m1(q)[0, [0, 1, 2, 3, 16]].tolist() == [6, 2, -1, 0.5, -6]
    assert scale.float().nan_to_num(-1).tolist() == [[1, 0.5], [0, 0], [-1, 0], [448, 0]]
    assert not q[1].any()


def test_partial_sums_are_added_in_fp32(device):
    x1, x2, x3 = (torch.randn(3, 5, n, device=device) for n in (128, 24, 8))
    gain, res = torch.rand(128, device=device), ref.random_floats(5, 128, device=device)
    packed, *floats = quant.fused_reduce_rms_mxfp4_quant(
        x1, gain, 1e-6, x2, gain[:24], 1e-6, x3, res, output_unquantized_inp1=True, dtype=torch.bfloat16
    )
    summed = x1.sum(0) + res
    norms = [torch.rms_norm(x, x.shape[1:], gain[: x.shape[1]], 1e-6) for x in (summed, x2.sum(0))]
    assert_bytes(packed, ref.quantize_mxfp4(norms[0]))
    torch.testing.assert_close(floats, [x.bfloat16() for x in (*norms, summed, x3.sum(0))])

    packed, other = quant.fused_reduce_act_mul_and_mxfp4_quant(x1, "silu", x2)
    gate, up = x1.sum(0).chunk(2, 1)
    assert_bytes(packed, ref.quantize_mxfp4(torch.nn.functional.silu(gate) * up))
    ref.assert_same(other, x2.sum(0).bfloat16())
    assert_bytes(quant.fused_flatten_mxfp4_quant(x1.transpose(0, 1)), ref.quantize_mxfp4(torch.cat([*x1], 1)))


@pytest.mark.parametrize("rows_for_token", [1, 2])
def test_scales_follow_the_sorted_slots(device, rows_for_token):
    m, k = 21, 96
    routed = torch.rand(m, 3, device=device).topk(2)
    ids, _, _, valid, _ = moe_sorting(routed.indices.int(), routed.values, 3, k, torch.bfloat16)
    x = (
        ref.random_floats(m * rows_for_token, k, device=device)
        * 2 ** torch.arange(m * rows_for_token, device=device)[:, None]
    )

    def expected(rounding):
        q, scale = ref.quantize_mxfp4(x, rounding)
        rows = scale.new_zeros(len(ids), k // 32)
        for place, entry in enumerate(ids[: valid[0]].tolist()):
            slot, token = divmod(entry, 2**24)
            if token < m:
                rows[place] = scale[token * rows_for_token + slot % rows_for_token]
        return q, ref.e8m0_shuffle(rows, row_multiple=32)

    assert_bytes(quant.fused_dynamic_mxfp4_quant_moe_sort(x, ids, valid, m, rows_for_token), expected("even"))
    assert_bytes(aiter_go.fused_dynamic_mxfp4_quant_moe_sort(x, ids, valid, m, 2, 32), expected("rceil"))
    scale = ref.quantize_mxfp4(x)[1]
    assert_bytes([moe_mxfp4_sort(scale.view(m, rows_for_token, -1), ids, valid, m)], expected("even")[1:])
    out = torch.ones_like(expected("even")[1])
    aiter_go.mxfp4_moe_sort_hip(out, scale, ids, valid, m, k)
    assert_bytes([out], expected("even")[1:])
    with pytest.raises(ValueError, match="token_num"):
        moe_mxfp4_sort(scale, ids, valid, len(scale) + 1)


def test_scales_in_the_tiles_that_the_products_read(device):
    scale = ref.random_bytes(2, 64, 16, device=device)
    shuffled = shuffle_scale_gemm(scale.mT.contiguous().mT, "gfx950", 32, 8)
    ref.assert_same(shuffled, ref.e8m0_shuffle(scale.flatten(0, 1), row_multiple=32).view(2, 2, 512))
    ref.assert_same(unshuffle_scale_gemm(shuffled[1]), scale[1])


@pytest.mark.parametrize("m", [3, 32])
@pytest.mark.parametrize("preshuffled", [False, True])
def test_fused_products(device, m, preshuffled):
    operands, x64, w64 = BY_NAME["afp4wfp4_preshuffle" if preshuffled else "afp4wfp4"].random(m, 32, 256, device)
    exact, each, one = (x64 @ w64.T).float(), torch.randn(m, 32, device=device), torch.tensor([3.0], device=device)

    def check(got, want):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)

    module = triton.fused_gemm_afp4wfp4_mul_add
    mul_add = module.fused_gemm_afp4wfp4_preshuffle_add_mul if preshuffled else module.fused_gemm_afp4wfp4_mul_add
    check(mul_add(*operands, 2, each, torch.float32), 2 * exact + each)
    check(mul_add(*operands, each, one, y=torch.empty_like(exact), fuse_type=1), exact + 3 * each)
    with pytest.raises(ValueError, match="b has shape"):
        mul_add(*operands, 2, each[0, :5])

    module, rope = triton.fused_gemm_afp4wfp4_split_cat, each.view(m, 4, 8)
    split = module.fused_gemm_afp4wfp4_preshuffle_split_cat if preshuffled else module.fused_gemm_afp4wfp4_split_cat
    heads = exact.view(m, 4, 8)
    got = split(*operands[:2], rope, *operands[2:], 3, 5, torch.float32)
    check(got, (torch.cat([heads[..., :3], rope], 2), heads[..., 3:]))

    x, w, bias = x64.bfloat16(), w64[:8].bfloat16(), each[0]
    both = triton.fused_gemm_afp4wfp4_a16w16.fused_gemm_afp4wfp4_a16w16
    got = both(*operands, x, w, preshuffled, bias, bias[:8], torch.float32)
    check(got, (exact + bias, (exact + bias)[:, :8]))
    check(triton.gemm_a16w16.gemm_a16w16(x, w, bias[:8], torch.float32), got[1])
    check(triton.gemm_a16w16_atomic.gemm_a16w16_atomic(x, w, y=torch.ones_like(got[1])), exact[:, :8] + 1)
    check(triton.fused_mul_add.fused_mul_add(exact.clone(), one, each), 3 * exact + each)
