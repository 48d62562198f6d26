"""What the aiter-shaped modules add to the operators. test_gemm.py covers their main GEMMs."""

import importlib
import importlib.util
import itertools
import shutil

import pytest
import torch
from aiter_go.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4_preshuffle, gemm_afp4wfp4_preshuffled_weight_scales
from aiter_go.ops.triton.gemm_afp4wfp4_pre_quant_atomic import gemm_afp4wfp4_pre_quant

import aiter_go
import reference as ref
from aiter_go import QuantType, dtypes
from aiter_go.ops.shuffle import shuffle_scale
from aiter_go.ops.triton.quant import dynamic_mxfp4_quant
from aiter_go.ops.triton.utils.gemm_config_utils import get_gemm_config
from aiter_go.utility import fp4_utils
from products import BY_NAME

M, N, K = 19, 80, 768
GETTERS = aiter_go.get_triton_quant, aiter_go.get_hip_quant, aiter_go.get_torch_quant
POINTS_TO_TABLE = r"aiter_go does not .*docs/compatibility\.md"


def test_dtypes():
    assert {name: str(getattr(dtypes, name)).removeprefix("torch.") for name in dtypes.d_dtypes} == {
        "i4x2": "int4",
        "fp4x2": "float4_e2m1fn_x2",
        "fp8_e8m0": "float8_e8m0fnu",
        "fp8": "float8_e4m3fn",
        "bf16": "bfloat16",
        **{f"fp{size}": f"float{size}" for size in (16, 32)},
        **{f"u{size}": f"uint{size}" for size in (8, 32, 64)},
        **{f"i{size}": f"int{size}" for size in (8, 16, 32, 64)},
    }


def test_quant_types():
    names = "No per_Tensor per_Token per_1x32 per_1x128 per_128x128 per_256x128 per_1024x128"
    assert " ".join(QuantType(value).name for value in range(len(QuantType))) == names


def test_the_triton_quantizer_returns_bytes(device):
    x = ref.random_floats(33, 104, device=device)
    for got, want in zip(dynamic_mxfp4_quant(x), ref.quantize_mxfp4(x), strict=True):
        assert got.dtype == torch.uint8
        ref.assert_same(got, want)


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_typed_quantizer_has_its_own_rounding(device, shuffle):
    x = ref.random_floats(33, 192, device=device)
    triton, hip, plain = (getter(QuantType.per_1x32) for getter in GETTERS)
    for (q, scale), rounding in (
        (fp4_utils.dynamic_mxfp4_quant(x, shuffle=shuffle), "even"),
        (triton(x, shuffle=shuffle), "even"),
        (hip(x, shuffle=shuffle), "rceil"),
        (plain(x, shuffle=shuffle), "rceil"),
        *((plain(x, shuffle=shuffle, round_mode=mode), rounding) for mode, rounding in enumerate(ref.ROUNDINGS)),
    ):
        want_q, want_scale = ref.quantize_mxfp4(x, rounding)
        assert (q.dtype, scale.dtype) == (dtypes.fp4x2, dtypes.fp8_e8m0)
        ref.assert_same(q, want_q)
        ref.assert_same(scale, ref.e8m0_shuffle(want_scale) if shuffle else want_scale)


def test_getters():
    assert [getter(QuantType.per_1x32) for getter in GETTERS] == [
        aiter_go.per_1x32_f4_quant_triton,
        aiter_go.per_1x32_f4_quant_hip,
        aiter_go.per_1x32_f4_quant,
    ]
    for getter in GETTERS:
        assert getter(QuantType.No)("x", quant_dtype=dtypes.bf16) == ("x", None)
        for kind in set(QuantType) - {QuantType.No, QuantType.per_1x32}:
            with pytest.raises(NotImplementedError, match=POINTS_TO_TABLE):
                getter(kind)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 0, 64)])
def test_the_torch_quantizers_scales_have_two_axes(device, shape):
    x = ref.random_floats(*shape, device=device)
    q, scale = aiter_go.per_1x32_f4_quant(x)
    want_q, want_scale = ref.quantize_mxfp4(x, "rceil")
    ref.assert_same(q, want_q)
    ref.assert_same(scale, want_scale.view(x.numel() // 64, 2))


def test_packing_down_the_columns(device):
    x = ref.random_floats(96, 5, device=device)
    for got, want in zip(aiter_go.per_1x32_f4_quant(x, pack_dim=0), ref.quantize_mxfp4(x.T, "rceil"), strict=True):
        assert got.is_contiguous()
        ref.assert_same(got, want.T)


@pytest.mark.parametrize(
    ("name", "value"), [("round_mode", 4), ("round_mode", -1), ("round_mode", []), ("pack_dim", 0)]
)
def test_the_torch_quantizer_names_a_bad_option(name, value):
    with pytest.raises(ValueError, match=name):
        aiter_go.per_1x32_f4_quant(torch.ones(2, 2, 32), **{name: value})


@pytest.mark.parametrize("shuffle", [shuffle_scale, fp4_utils.e8m0_shuffle])
def test_scale_shuffles_pass_none_and_fp32_through(device, shuffle):
    scale = ref.random_bytes(5, 3, device=device)
    ref.assert_same(shuffle(scale), ref.e8m0_shuffle(scale))
    floats = scale.float()
    assert shuffle(floats) is floats
    assert shuffle(None) is None


def test_asm_and_blockscale_write_the_first_rows_of_their_output(device):
    arguments, x64, w64 = BY_NAME["a4w4"].random(M, N, K, device)
    for function in (aiter_go.gemm_a4w4_asm, aiter_go.gemm_a4w4_blockscale):
        out = torch.full((32, N), 7, dtype=torch.float16, device=device)
        assert function(*arguments, out) is out
        ref.assert_product(out[:M], x64, w64)
        assert (out[M:] == 7).all()


def test_asm_options_in_aiters_order(device):
    arguments, x64, w64 = BY_NAME["a4w4_plain"].random(M, N, K, device)
    out, bias = torch.empty(M, N, device=device), ref.random_floats(M, N, device=device, dtype=torch.float32)
    aiter_go.gemm_a4w4_asm(*arguments, out, "kernel", bias, 0.5, 2.0, False, 1)
    ref.assert_product(out, x64, w64, alpha=0.5, addend=2 * bias)


def test_none_means_the_default_as_in_aiter(device):
    arguments, x64, w64 = BY_NAME["a4w4"].random(M, N, K, device)
    nones = {"alpha": None, "beta": None, "bpreshuffle": None}
    ref.assert_product(aiter_go.gemm_a4w4(*arguments, **nones), x64, w64)
    ref.assert_product(aiter_go.gemm_a4w4_asm(*arguments, torch.empty(M, N, device=device), **nones), x64, w64)


@pytest.mark.parametrize("name", [name for name in BY_NAME if "wfp4" in name])
def test_no_dtype_means_torchs_default_as_in_aiter(name):
    arguments, _, _ = BY_NAME[name].random(M, N, K, "cpu")
    assert BY_NAME[name].function(*arguments, dtype=None).dtype == torch.float32


@pytest.mark.parametrize("m", [31, 32])
def test_preshuffle_switches_scale_layout_at_32_rows(device, m):
    arguments, x64, w64 = BY_NAME["afp4wfp4_preshuffle"].random(m, N, K, device)
    for function in (gemm_afp4wfp4_preshuffle, gemm_afp4wfp4_preshuffled_weight_scales):
        ref.assert_product(function(*arguments), x64, w64)


def test_pre_quant_adds_into_y(device):
    arguments, x64, w64 = BY_NAME["a16wfp4"].random(M, N, K, device)
    ref.assert_product(gemm_afp4wfp4_pre_quant(*arguments), x64, w64)
    y = torch.full((M, N), 100.0, device=device)
    assert gemm_afp4wfp4_pre_quant(*arguments, torch.float32, y) is y
    ref.assert_product(y, x64, w64, addend=torch.full_like(y, 100))


def test_preshuffle_compiles_on_both_sides_of_32_rows():
    compiled = torch.compile(gemm_afp4wfp4_preshuffle, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (5, 31, 32, 70):
        arguments, _, _ = BY_NAME["afp4wfp4_preshuffle"].random(m, N, K, "cpu")
        ref.assert_same(compiled(*arguments), gemm_afp4wfp4_preshuffle(*arguments))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++ for the CPU")
def test_inductor_compiles_the_views_of_packed_tensors():
    def quantize(x):
        return *aiter_go.per_1x32_f4_quant(x, pack_dim=0), *aiter_go.get_torch_quant(QuantType.per_1x32)(x[None])

    x = ref.random_floats(64, 96, device="cpu")
    for got, want in zip(torch.compile(quantize, fullgraph=True)(x), quantize(x), strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        ref.assert_same(got, want)


def test_gemm_config():
    keys = "BLOCK_SIZE_M BLOCK_SIZE_N BLOCK_SIZE_K GROUP_SIZE_M num_warps num_stages waves_per_eu matrix_instr_nonkdim"
    for m in (0, 1, 16, 31, 32, 33, 64, 8192):
        config, is_tuned = get_gemm_config("GEMM-AFP4WFP4", m)
        assert get_gemm_config("other", m, 16, 64, (4, 8), "file", "triton", 2) == (config, is_tuned) == (config, False)
        assert set(config) == {*keys.split(), "cache_modifier", "NUM_KSPLIT"}
        assert config["BLOCK_SIZE_M"] <= 16 if m < 32 else config["BLOCK_SIZE_M"] >= 32
        assert config["BLOCK_SIZE_K"] % 256 == 0
        config.clear()  # callers change it
    with pytest.raises(ValueError, match="M is -1"):
        get_gemm_config("GEMM-AFP4WFP4", -1)
    with pytest.raises(TypeError, match="M is a str"):
        get_gemm_config("GEMM-AFP4WFP4", "1")


def test_program_ids_cover_each_tile_once_in_groups_of_rows():
    pytest.importorskip("triton")
    from aiter_go.ops.triton.utils._triton.pid_preprocessing import pid_grid, remap_xcd

    for rows, cols, group in itertools.product((1, 5, 8), (1, 3, 4), (1, 2, 3, 8)):
        ids = range(rows * cols)
        tiles = sorted(itertools.product(range(rows), range(cols)), key=lambda t: (t[0] // group, t[1], t[0]))
        assert [pid_grid.fn(pid, rows, cols, group) for pid in ids] == tiles
        assert sorted(remap_xcd.fn(pid, len(ids)) for pid in ids) == list(ids)


@pytest.mark.parametrize("root", ["aiter", "aiter_go"])
class TestWhatWeLack:
    @pytest.mark.parametrize(
        ("statement", "error"),
        [
            ("import ROOT; ROOT.gemm_a8w8", AttributeError),
            ("import ROOT; ROOT.ops.triton.quant.dynamic_mxfp8_quant", AttributeError),
            ("from ROOT import gemm_a8w8", ImportError),
            ("from ROOT.ops.shuffle import shuffle_weight_NK", ImportError),
            ("import ROOT.mla", ModuleNotFoundError),
            ("from ROOT.jit.utils.torch_guard import torch_compile_guard", ModuleNotFoundError),
            ("from ROOT.ops.triton.gemm.basic.gemm_a8w8 import gemm_a8w8", ModuleNotFoundError),
        ],
    )
    def test_errors(self, as_aiter, root, statement, error):
        with pytest.raises(error, match=POINTS_TO_TABLE if error is AttributeError else "aiter"):
            exec(statement.replace("ROOT", root), {})

    def test_probes_say_no(self, as_aiter, root):
        assert not hasattr(importlib.import_module(root), "gemm_a8w8")
        assert importlib.util.find_spec(f"{root}.mla") is None
        with pytest.raises(ModuleNotFoundError) as caught:
            importlib.import_module(f"{root}.ops.mha")
        assert caught.value.name == f"{root}.ops.mha"


def test_other_packages_keep_their_own_errors(as_aiter):
    for name in ("aiter_go_other", "aiterx", "json.nothing"):
        with pytest.raises(ModuleNotFoundError, match=f"^No module named '{name}'$"):
            importlib.import_module(name)
