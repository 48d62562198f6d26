"""The outputs that aiter and SGLang gave, bit for bit. They also vouch for our references."""

import pytest
import torch

import aiter_go
import reference as ref


def cases(vectors, group, device):
    return [{name: tensor.to(device) for name, tensor in case.items()} for case in vectors[group].values()]


@pytest.mark.parametrize("rounding", ref.ROUNDINGS)
@pytest.mark.parametrize("implementation", ["ours", "reference"])
def test_quantize(vectors, device, rounding, implementation):
    quantize = aiter_go.quantize if implementation == "ours" else ref.quantize_mxfp4
    known = [case for case in cases(vectors, "quantize", device) if f"{rounding}_q" in case]
    assert len(known) >= 10
    for case in known:
        q, scale = quantize(case["x"], rounding=rounding)
        ref.assert_same(scale, case[f"{rounding}_scale"])
        ref.assert_same(q, case[f"{rounding}_q"])


@pytest.mark.parametrize("module", [aiter_go, ref], ids=["ours", "reference"])
def test_shuffles(vectors, device, module):
    for case in cases(vectors, "e8m0_shuffle", device):
        ref.assert_same(module.e8m0_shuffle(case["x"]), case["out"])
    for case in cases(vectors, "shuffle_weight", device):
        ref.assert_same(module.shuffle_weight(case["x"], tuple(case["layout"].tolist())), case["out"])


def test_unshuffles(vectors, device):
    for case in cases(vectors, "e8m0_shuffle", device):
        ref.assert_same(aiter_go.e8m0_unshuffle(case["out"], *case["x"].shape), case["x"])
    for case in cases(vectors, "shuffle_weight", device):
        ref.assert_same(aiter_go.unshuffle_weight(case["out"], tuple(case["layout"].tolist())), case["x"])


def test_gemm(vectors, device):
    triton = aiter_go.ops.triton
    for case in cases(vectors, "gemm", device):
        a, a_q, b_q, b_scale = case["a"], case["a_q"], case["b_q"], case["b_scale"]
        x64, w64 = ref.decode_mxfp4(a_q, case["a_scale"]), ref.decode_mxfp4(b_q, b_scale)
        torch.testing.assert_close(x64 @ w64.T, case["y"], rtol=1e-12, atol=1e-12)
        shuffled_scales = case["a_scale_shuffled"], case["b_scale_shuffled"]
        for y in (
            aiter_go.gemm_a4w4(a_q, case["b_shuffled"], *shuffled_scales),
            aiter_go.gemm_a4w4(a_q, b_q, *shuffled_scales, bpreshuffle=False),
            triton.gemm_afp4wfp4.gemm_afp4wfp4(a_q, b_q, case["a_scale"], b_scale),
            triton.gemm_a16wfp4.gemm_a16wfp4(a, b_q, b_scale),
        ):
            ref.assert_product(y, x64, w64)


def test_awq_dequantize(vectors, device):
    for case in cases(vectors, "awq_dequantize", device):
        packed = case["qweight"], case["scales"], case["qzeros"]
        ref.assert_same(aiter_go.awq_dequantize(*packed), case["out"])
        ref.assert_same(ref.decode_awq(*packed), case["out"].double())
