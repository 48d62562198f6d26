"""What aiter's scripts import around the kernels."""

import argparse
import logging

import pytest
import torch

import aiter_go
from aiter_go import dtypes
from aiter_go.jit.core import get_module
from aiter_go.jit.utils import chip_info
from aiter_go.ops.triton.utils import types
from aiter_go.ops.triton.utils._triton import arch_info
from aiter_go.test_common import benchmark, checkAllclose, perftest, run_perftest


def test_check_allclose_returns_the_share_that_differs():
    a, b = torch.ones(100), torch.ones(100)
    assert checkAllclose(a, b) == 0
    a[:2] = 1.25
    assert checkAllclose(a, b, catastrophic_check=True) == 0.02
    with pytest.raises(AssertionError, match=r"2 of 100 elements differ .* 0\.25"):
        checkAllclose(a, b, max_abs_delta=0.1)
    for gross in 2, torch.nan, torch.inf:
        a[0] = gross
        assert checkAllclose(a, b) == 0.02
        assert checkAllclose(a, b, catastrophic_check=True, printLog=False) == 1
        with pytest.raises(AssertionError, match="catastrophic"):
            checkAllclose(a, b, catastrophic_check=True)


def test_perftest_takes_turns_and_ends_on_the_originals(device):
    seen, q = [], aiter_go.shuffle_weight(aiter_go.quantize(torch.ones(16, 64, device=device))[0])

    @perftest(num_iters=7, num_warmup=1, num_rotate_args=3)
    def work(q, *, out):
        seen.append((q.data_ptr(), q.is_shuffled))
        return out.fill_(len(seen))

    out = torch.zeros(1, device=device)
    result, microseconds = work(q, out=out)
    assert result is out and out.item() == 8 and microseconds > 0
    assert len(set(seen)) == 3
    assert run_perftest(torch.add, out, other=1, num_iters=2)[0].item() == 9


def test_benchmark_makes_a_row():
    assert benchmark()(lambda m, n=2: {"us": m * n})(3) == {"m": 3, "n": 2, "us": 6}
    assert benchmark()(lambda m: None)(m=3) == {"m": 3}


def test_option_parsers():
    assert [dtypes.str2tuple(text) for text in ("4", "4,", "(4, 8)")] == [4, (4,), (4, 8)]
    assert dtypes.str2Dtype("bf16") is dtypes.d_dtypes["bf16"] is torch.bfloat16
    assert dtypes.str2Dtype("PER_1x32, fp4x2,none") == (aiter_go.QuantType.per_1x32, dtypes.fp4x2, None)
    assert dtypes.str2ActivationType("silu") is aiter_go.ActivationType.Silu
    assert [dtypes.str2bool(word) for word in ("Yes", "0", True)] == [True, False, True]
    for parse in dtypes.str2tuple, dtypes.str2Dtype, dtypes.str2bool, dtypes.str2ActivationType:
        with pytest.raises(argparse.ArgumentTypeError, match="what"):
            parse("what")


def test_the_chip_is_a_gfx950():
    assert chip_info.get_gfx() == arch_info.get_arch() == "gfx950" and arch_info.is_fp4_avail()
    assert types.str_to_torch_dtype["fp8e4m3"] is types.str_to_torch_dtype["float8_e4m3fn"] is dtypes.fp8


def test_the_default_rounding_is_the_quantizers():
    x, mode = torch.randn(8, 256), get_module("module_aiter_core").kDefaultMxScaleRoundMode
    scales = aiter_go.quant_mxfp4_hip(x)[1], aiter_go.quant_mxfp4_hip(x, round_mode=mode)[1]
    assert torch.equal(*(scale.view(torch.uint8) for scale in scales))


def test_the_drop_in_prints_the_log(monkeypatch, capsys, request):
    monkeypatch.setattr(aiter_go.logger, "handlers", [])
    monkeypatch.delenv("AITER_LOG_LEVEL", raising=False)
    request.getfixturevalue("as_aiter")
    logging.getLogger("aiter").info("shown")
    assert capsys.readouterr().err == "[aiter] shown\n"
