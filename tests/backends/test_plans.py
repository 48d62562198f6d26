"""The CUDA GEMM with its plan forced: each choice of the planner, on ragged shapes and extreme scales."""

import dataclasses
import functools
import random
import re

import pytest
import torch

import aiter_go
import reference as ref
from aiter_go import _plans
from products import BY_NAME

pytestmark = pytest.mark.cuda

# Each product, with its dtype and the options by which _plans knows it.
KINDS = {
    "a16wfp4_preshuffle": (torch.bfloat16, {}),
    "a4w4": (torch.bfloat16, {"activations": "packed"}),
    "afp4wfp4": (torch.bfloat16, {"activations": "packed", "shuffled": False}),
    "mxfp4_shuffled": (torch.float16, {"activations": "float"}),
    "nvfp4": (torch.float16, {"format": "nvfp4"}),
    "nvfp4_shuffled": (torch.bfloat16, {"format": "nvfp4", "shuffled": True}),
    "awq": (torch.bfloat16, {"format": "awq", "group_size": 32}),
    "awq_128": (torch.float16, {"format": "awq"}),  # which takes k in order
}
PRODUCTS = BY_NAME | {"awq_128": dataclasses.replace(BY_NAME["awq"], group=128)}
W4A4 = ("a16wfp4_preshuffle", "a4w4", "afp4wfp4")


def fields(tiling):
    instruction, source, _ = tiling.split(maxsplit=2)
    names = ("tokens", "rows", "rowwarps", "kwarps", "split", "persm")
    f = dict(zip(names, map(int, re.findall(r"(?<=[=x])\d+", tiling)), strict=True))
    return {"instruction": instruction, "source": source, "warp_rows": f["rows"] // f["rowwarps"], **f}


def suits(tiling, kind):
    f = fields(tiling)
    if "fp8" in f["instruction"]:
        return kind in W4A4
    if f["source"] == "in-order":
        return kind.startswith("nvfp4")  # test_delivery.py has MXFP4, in bf16
    return "awq" not in kind or f["rowwarps"] != 12


@functools.cache
def all_cases():
    cases = [(tiling, kind) for tiling in _plans.tilings() for kind in KINDS if suits(tiling, kind)]
    random.Random(0).shuffle(cases)
    return cases


def covering_cases():
    """Few cases in which each of these combinations occurs."""
    combinations = [
        ("instruction", "source", "kind"),
        ("instruction", "tokens", "warp_rows"),
        ("kind", "warp_rows"),
        ("instruction", "source", "warp_rows"),
        ("rows", "kwarps"),
        ("kind", "rows"),
        ("kind", "kwarps"),
        ("instruction", "split"),
        ("instruction", "source", "persm"),
    ]

    def features(case):
        f = {**fields(case[0]), "kind": case[1]}
        return {(names, tuple(f[name] for name in names)) for names in combinations}

    pool = {case: features(case) for case in all_cases() if fits_on_paper(case[0])}
    missing, chosen = set().union(*pool.values()), []
    while missing:
        chosen.append(max(pool, key=lambda case: len(pool[case] & missing)))
        missing -= pool[chosen[-1]]
    return chosen


def fits_on_paper(tiling):
    """Three stages fit Hopper's shared memory. The planner knows better, but only where there is a GPU."""
    f = fields(tiling)
    x_bytes = f["tokens"] * (128 if "fp8" in tiling else 256)
    return 3 * f["kwarps"] * (x_bytes + 76 * f["rows"]) < (228_000 if f["tokens"] == 256 else 180_000) / f["persm"]


def shape_for(tiling, kind):
    """(M, N, K) that end within a tile and a stage, and where possible go round the ring and through the tiles."""
    f = fields(tiling)
    m, n = 2 * f["tokens"] + 3, 2 * f["rows"] + (32 if "awq" in kind else 16)
    if f["source"] != "resident" and f["kwarps"] * f["split"] == 1:
        m, n = m + 7 * f["tokens"], n + 30 * f["rows"]
    dtype, options = KINDS[kind]
    any_k = kind != "awq_128" and f["source"] != "in-order"
    for stages in (19, 9, 3, 1):
        # 64 more leaves plain scales unaligned; 256 more lets them be copied.
        k = min(stages * f["split"], 40) * f["kwarps"] * 128 + (64 if f["split"] % 2 and any_k else 256)
        k += k % 256 * (f["source"] == "in-order")  # for NVFP4's rows of scales
        try:
            _plans.describe(m, n, k, dtype=dtype, precision="fp8", **options)
        except RuntimeError:
            continue
        return m, n, k
    return pytest.skip(f"{tiling} does not fit this card")


def weights_at_every_scale(n, k, x_scale):
    """Scale bytes from 0 to 252 that bring each product with x near 1, and one NaN."""
    q, scale = ref.random_mxfp4(n, k, "cuda", 0, 2)
    scale = (scale.int() + 253 - x_scale.int()).clamp(0, 252).to(torch.uint8)
    scale[n // 2, -1] = 255
    return q, scale


def check(tiling, kind):
    product, dtype = PRODUCTS[kind], KINDS[kind][0]
    fp8 = "fp8" in tiling
    run = functools.partial(product.function, precision="fp8") if fp8 else product.function
    with _plans.forced(tiling):
        m, n, k = shape_for(tiling, kind)
        x, w = (torch.randn(rows, k, device="cuda", dtype=dtype) for rows in (m, n))
        arguments, x64, w64 = product.operands(x, w)
        y = run(*arguments)
        ref.assert_same(run(*arguments), y)
        if fp8:
            assert ((y - x64 @ w64.T).abs() <= 2.0**-8 * y.abs() + 2.0**-13 * (x64.abs() @ w64.abs().T)).all()
            return
        ref.assert_product(y, x64, w64)
        if kind == "mxfp4_shuffled":
            # Each row's scales straddle another pair of the bands that fp16 holds.
            q, scale = ref.random_mxfp4(n, k, "cuda", 0, 20)
            least = 40 + torch.arange(n, device="cuda") % 150
            scale += least.to(torch.uint8)[:, None]
            scale[n // 2, -1], factors = 255, 2.0 ** (107 - least)
            arguments, x64, w64 = product.operands(x, (q, scale))
            ref.assert_product(run(*arguments, global_scale=factors), x64, w64 * factors[:, None])
        if kind in W4A4:
            # Only the later blocks are extreme, so that both ways of decoding take turns.
            x_scale = ref.random_bytes(k // 32, device="cuda", low=3, high=250)
            x_scale[: k // 64] = 128
            x = ref.random_bytes(m, k // 2, device="cuda"), x_scale.expand(m, -1).contiguous()
            arguments, x64, w64 = product.operands(x, weights_at_every_scale(n, k, x_scale))
            ref.assert_product(run(*arguments), x64, w64)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = covering_cases() if torch.cuda.is_available() else all_cases()[:1]
        metafunc.parametrize("case", cases, ids=" ".join)


def test_covering_plans(case):
    check(*case)


@pytest.mark.huge
@pytest.mark.parametrize("tiling", _plans.tilings())
def test_every_plan(tiling):
    cases = [case for case in all_cases() if case[0] == tiling]
    check(*max(cases, key=lambda case: fits_on_paper(case[0]) or case[1] != "mxfp4_shuffled"))


@pytest.mark.parametrize("card", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize(("m", "kind"), [(1, "nvfp4"), (13, "a4w4"), (40, "awq"), (700, "a16wfp4_preshuffle")])
def test_plans_of_cards_without_wgmma(card, m, kind):
    if card in ("sm_80", "sm_100") and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip(f"this card has less shared memory than {card}")
    n, k = 2080, 2336
    dtype, options = KINDS[kind]
    arguments, x64, w64 = BY_NAME[kind].random(m, n, k, "cuda", dtype)
    with _plans.forced(card):
        assert _plans.describe(m, n, k, dtype=dtype, **options).startswith("mma ")
        ref.assert_product(BY_NAME[kind].function(*arguments), x64, w64)


@pytest.mark.parametrize(
    "tiling",
    [
        "mma resident tile=8x64 warps=2x4 split=1 persm=1",
        "wgmma prepared tile=32x128 warps=4x2 split=2 persm=1",
        "wgmma stream-k tile=128x128 warps=8x1 split=1 persm=1",
    ],
)
def test_least_times_greatest_scale_on_each_tensor_core(tiling):
    """2^-127 is a subnormal in bf16. Each side has it in turn."""
    if tiling.startswith("wgmma") and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this card has no wgmma")
    product, k = BY_NAME["a4w4"], 1024

    def ones(rows, scale):
        return [torch.full((rows, k // d), v, dtype=torch.uint8, device="cuda") for d, v in ((2, 0x22), (32, scale))]

    for x_scale, w_scale in ((0, 254), (254, 0)):
        arguments, _, _ = product.operands(tuple(ones(5, x_scale)), tuple(ones(48, w_scale)))
        with _plans.forced(tiling):
            assert (product.function(*arguments) == k).all()


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")
class TestFP8:
    TILING = "wgmma-fp8 prepared tile=128x128 warps=8x1 split=1 persm=1"

    def run(self, x, w):
        arguments, x64, w64 = BY_NAME["a4w4"].operands(x, w)
        with _plans.forced(self.TILING):
            return aiter_go.gemm_a4w4(*arguments, dtype=torch.float32, precision="fp8"), x64 @ w64.T

    def test_every_code_is_exact_down_to_13_binades_below_its_row(self):
        q = ref.pack(torch.arange(32, dtype=torch.uint8, device="cuda") % 16).repeat(16, 14)
        scale = (140 - torch.arange(14, device="cuda")).to(torch.uint8).repeat(16, 1)
        y, want = self.run(torch.eye(14 * 32, device="cuda"), (q, scale))
        assert torch.equal(y.double(), want)

    @pytest.mark.parametrize(("x_scale", "w_scale"), [(10, 240), (240, 2), (127, 127)])
    def test_extreme_scales_cancel_and_nan_stays_in_its_row(self, x_scale, w_scale):
        x = ref.random_mxfp4(70, 512, "cuda", x_scale, x_scale + 1)
        w = ref.random_mxfp4(48, 512, "cuda", w_scale, w_scale + 1)
        x[1][3, 5] = w[1][7, 15] = 255
        y, want = self.run(x, w)
        assert torch.equal(y.isnan(), want.isnan())
        assert (y - want).nan_to_num().norm() < 1e-3 * want.nan_to_num().norm()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize("pairing", [None, "halves", "runs16", "alternate"])
    def test_float_activations_are_rounded_to_e4m3_by_row(self, dtype, pairing):
        x = (torch.randn(200, 1056, device="cuda") * torch.logspace(-2, 1, 200, device="cuda")[:, None]).to(dtype)
        q, scale = ref.random_mxfp4(192, 1056, "cuda", 112, 114)
        scale += ref.random_bytes(192, 1, device="cuda", low=0, high=8)
        factors = 2.0 ** (7 - x.float().abs().amax(1, keepdim=True).log2().floor())
        rounded = ((x * factors).to(torch.float8_e4m3fn).float() / factors).to(dtype)
        activation = pairing and aiter_go.Activation("silu", pairing)
        want = aiter_go.weight_only_gemm(rounded, q, scale, activation=activation).double()
        with _plans.forced(self.TILING):
            y = aiter_go.weight_only_gemm(x, q, scale, activation=activation, precision="fp8")
        assert ((y - want).norm(dim=1) < 0.01 * want.norm(dim=1) + 1e-6).all()

    def test_a_long_positive_sum_loses_no_more_than_a_short_one(self):
        errors = []
        for k in (1024, 16384):
            y, want = self.run(*(torch.randn(rows, k, device="cuda").abs() for rows in (70, 48)))
            errors.append(((y - want).norm() / want.norm()).item())
        assert errors[1] < 1.5 * errors[0] + 1e-3


def test_precompile_leaves_nothing_to_compile(monkeypatch, tmp_path):
    n, k, product = 96, 1280, BY_NAME["mxfp4"]
    bias = torch.randn(n, dtype=torch.bfloat16, device="cuda")
    assert aiter_go.precompile(n, k, max_m=70, activations="float", shuffled=False, bias=True) > 1
    monkeypatch.setenv("AITER_GO_CACHE_DIR", str(tmp_path / "cache"))
    (x, *weights), x64, w64 = product.random(70, n, k, "cuda")
    for m in range(1, 71):
        ref.assert_product(product.function(x[:m], *weights, bias=bias), x64[:m], w64, addend=bias)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
