"""Keeps the table in docs/compatibility.md true."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

import aiter_go
import reference as ref
from products import BY_NAME

M, N, K = 32, 32, 64
POINTS_TO_TABLE = r"aiter_go does not .*docs/compatibility\.md"
TRITON_ONLY = "aiter_go.ops.triton.utils._triton.pid_preprocessing"
FORMER_PLACE = re.compile(r"(?<=triton\.)(gemm\.\w+|fusions)\.")


class Row(NamedTuple):
    name: str
    parameters: str  # empty unless it is a function
    modules: list[str]
    ignored: list[str]
    refused: list[str]

    def load(self, module=None):
        module = module or self.modules[0]
        if module == TRITON_ONLY:
            pytest.importorskip("triton")
        return getattr(importlib.import_module(module), self.name)

    def signature(self):
        return inspect.signature(eval(f"lambda {self.parameters}: None", dict(vars(aiter_go.dtypes))))


def read_table():
    text = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text(encoding="utf-8")
    for line in text.split("## Compatibility table")[1].split("\n## ")[0].splitlines():
        if line.startswith("| `"):
            names, paths, ignored, refused = (re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1])
            modules = [f"aiter_go.{path}".rstrip(".") for path in paths]
            modules += [FORMER_PLACE.sub("", module) for module in modules if FORMER_PLACE.search(module)]
            for call in names:
                name, _, parameters = call.removesuffix(")").partition("(")
                yield Row(name, parameters, modules, ignored, refused)


ROWS = list(read_table())
ON_TENSORS = [row for row in ROWS if row.parameters and not row.name.startswith(("get_", "pid_", "remap_", "str2"))]
ON_TENSORS = [row for row in ON_TENSORS if row.modules != ["aiter_go.test_common"]]
# test_fused_moe.py has the options of these.
ON_TENSORS = [row for row in ON_TENSORS if not re.search("^(fused_)?moe(?!_mxfp4)|topk|a16w4$", row.name)]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def required_arguments(row, device="cpu"):
    """The same values at each call, in new tensors."""
    torch.manual_seed(0)
    x, out = ref.random_floats(M, K, device=device), torch.ones(M, N, device=device)
    q, scale = ref.quantize_mxfp4(x)
    name, ids = row.name, [torch.arange(M, device=device).flip(0), torch.tensor([M], device=device), M]
    grouped = [q, ref.shuffle_weight(q).view(N // 16, -1), *[ref.e8m0_shuffle(scale)] * 2]
    product = grouped if "preshuffle" in name else [q, q, scale, scale]
    if re.search("mul_add|add_mul", name):
        return [*product, 0.5, out] if "gemm" in name else [x, 0.5, 2]
    if "split_cat" in name:
        return [*product[:2], out.view(M, 4, -1), *product[2:], 3, 5]
    if re.match("gemm_a(4w4|16wfp4|fp4)", name):
        product = {
            "a4w4_asm": "a4w4",
            "a4w4_blockscale": "a4w4",
            "afp4wfp4_pre_quant": "a16wfp4",
            "afp4wfp4_preshuffled_scales": "afp4wfp4_scales",
            "afp4wfp4_preshuffled_weight_scales": "afp4wfp4_preshuffle",
        }.get(name[5:], name[5:])
        return BY_NAME[product].random(M, N, K, device)[0] + [out] * name.startswith("gemm_a4w4_")
    return {
        "shuffle_weight": [torch.cat([q, q.flip(0)])],
        "mxfp4_to_f32": [q],
        "shuffle_scale": [torch.cat([scale, scale + 3])],
        "e8m0_shuffle": [scale],
        "e8m0_to_f32": [scale],
        "fused_rms_mxfp4_quant": [x, x[0], 1e-6],
        "act_mul_and_mxfp4_quant": [x, "silu"],
        "fused_reduce_rms_mxfp4_quant": [x, x[0], 1e-6],
        "fused_reduce_act_mul_and_mxfp4_quant": [torch.stack([x, x]), "silu"],
        "fused_flatten_mxfp4_quant": [x.view(M, 2, -1)],
        "fused_dynamic_mxfp4_quant_moe_sort": [x, *ids, 1] + [32] * ("aiter_go" in row.modules),
        "quant_mxfp4_hip": [torch.cat([x, -x])],
        "moe_mxfp4_sort": [scale, *ids],
        "mxfp4_moe_sort_fwd": [scale, *ids, K],
        "mxfp4_moe_sort_hip": [scale.new_zeros(M, 8), scale, *ids, K],
        "shuffle_scale_gemm": [ref.random_bytes(M, 8, device=device)],
        "unshuffle_scale_gemm": [ref.random_bytes(1, 256, device=device)],
        "gemm_a8wfp4": [x.to(torch.float8_e4m3fn), q, None, out[:, :1], scale],
        "gemm_a16w16": [x, x],
        "gemm_a16w16_atomic": [x, x],
        "batched_gemm_afp4wfp4": [q[None], q[None], scale[None], scale[None]],
        "batched_gemm_a16wfp4": [x[None], q[None], scale[None]],
        "batched_gemm_afp4wfp4_pre_quant": [x[None], q[None], scale[None]],
        "fused_gemm_afp4wfp4_a16w16": [*grouped, x, x],
    }.get(name, [x])


def call_with(row, option, value):
    """Calls the function with one option set, and with what that option needs in order to matter."""
    x2 = {"x2": torch.ones(M, 8).bfloat16(), "x2_weight": torch.ones(8).bfloat16()}
    needs = {
        "atomic_add": {"y": torch.ones(M, N)},
        "experts_cnt": {"is_guinterleave": True, "gate_up": True},
        "gate_up": {"is_guinterleave": True, **({"experts_cnt": 1} if row.name == "shuffle_scale" else {})},
        "is_guinterleave": {"gate_up": True, **({"experts_cnt": 1} if row.name == "shuffle_scale" else {})},
        "beta": {"bias": torch.ones(M, N)},
        "bias": {"beta": 1.0},
        **dict.fromkeys(["x2", "x2_weight", "x2_epsilon"], x2),
    }
    if row.name == "quant_mxfp4_hip":
        needs = {"gate_up": {"a16w4_shuffle": True, "shuffle_weight": True}, "shuffle_weight": {"e8m0_shuffle": True}}
    elif row.name.startswith("fused_reduce"):
        needs |= {"dtype": x2 if "rms" in row.name else {"x2": x2["x2"]}, "out3": {"x3": torch.ones(2, M, N)}}
        needs |= {} if "rms" in row.name else {"x2": {}}
    elif "a16w16" in row.name:
        needs = {}
    options = {} if value is None else {**needs.get(option, {}), option: value}
    arguments = required_arguments(row)
    if option == "y" and value is not None and row.name.startswith("batched"):
        options["y"] = value[None]
    if option == "is_fp4_preshuffled" and not value:
        arguments[:4] = required_arguments(row._replace(name="fused_gemm_afp4wfp4_mul_add"))[:4]
        arguments[1] = arguments[1].flip(0)
    return row.load()(*arguments, **options)


def other_value(option, default):
    if isinstance(default, bool):
        return not default
    return {
        "bias": torch.ones(M, N),
        "activation": "relu",
        "arch": "gfx1250",
        **{name: torch.ones(N) for name in ("bias_fp4", "bias_bf16")},
        **{name: torch.ones(M, N) for name in ("out3", "y_fp4", "y_bf16")},
        "fuse_type": 1,
        "out": torch.ones(M, K),
        "x3": torch.ones(2, M, N),
        "config": {"NUM_KSPLIT": 4, "BLOCK_SIZE_M": 32},
        "dtype": torch.float16,
        "global_A_scale": torch.ones(1),
        "global_B_scale": torch.ones(1),
        "inargs": "triton",
        "kernelName": "any",
        "layout": (32, 16),
        "num_rows": torch.tensor([1]),
        "pack_dim": 0,
        "quant_dtype": torch.float8_e4m3fn,
        "res1": torch.ones(M, K).bfloat16(),
        "scale": torch.ones(1),
        "scaling_mode": "floor",
        "x2": torch.ones(M, 8).bfloat16(),
        "x2_weight": torch.zeros(8).bfloat16(),
        "y": torch.ones(M, N),
    }.get(option, 2)


def fingerprint(result):
    return [t if t is None else (t.dtype, t.stride(), ref.bits(t).tolist()) for t in tree_leaves(result)]


@each(ROWS)
def test_each_name_is_one_object_with_the_listed_signature(row):
    function = row.load()
    assert all(row.load(module) is function for module in row.modules)
    if row.parameters:
        parameters = inspect.signature(getattr(function, "fn", function)).parameters.values()
        aiters = [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]
        assert aiters == [(p.name, p.default) for p in row.signature().parameters.values()]
        assert {*row.ignored, *row.refused} <= set(row.signature().parameters)


def test_every_public_name_is_listed():
    listed = {(module, row.name) for row in ROWS for module in row.modules}
    names = ["aiter_go.dtypes", "aiter_go.test_common"]
    for package in (aiter_go.ops, aiter_go.utility, importlib.import_module("aiter_go.jit")):
        names += [found.name for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    if not importlib.util.find_spec("triton"):
        names.remove(TRITON_ONLY)
    for module in map(importlib.import_module, names):
        for name in vars(module).get("__all__", ()):
            assert inspect.ismodule(getattr(module, name)) or (module.__name__, name) in listed
        with pytest.raises(AttributeError, match=POINTS_TO_TABLE):
            module.no_such_name  # noqa: B018


@each(ON_TENSORS)
def test_each_option_is_supported_ignored_or_refused_as_listed(row):
    for option, parameter in row.signature().parameters.items():
        if parameter.default is parameter.empty:
            continue
        other = other_value(option, parameter.default)
        if option in row.refused:
            with pytest.raises(NotImplementedError, match=POINTS_TO_TABLE):
                call_with(row, option, other)
        else:
            same = fingerprint(call_with(row, option, other)) == fingerprint(call_with(row, option, parameter.default))
            assert same == (option in row.ignored), option


@each([row for row in ON_TENSORS if re.match("gemm_a(4w4|16wfp4|fp4)", row.name)])
def test_each_gemm_passes_on_its_precision(row):
    with pytest.raises(ValueError, match="precision"):
        call_with(row, "precision", "fp4")


@each(ON_TENSORS)
def test_errors_use_the_functions_own_argument_names(row):
    arguments = required_arguments(row)
    for i, name in enumerate(list(row.signature().parameters)[: len(arguments)]):
        if isinstance(arguments[i], torch.Tensor):
            with pytest.raises(TypeError, match=rf"\b{name}\b"):
                row.load()(*arguments[:i], "no tensor", *arguments[i + 1 :])


@each(ON_TENSORS)
def test_each_function_compiles_to_one_graph(row):
    function = row.load()
    torch.compiler.reset()
    compiled = torch.compile(lambda *arguments: function(*arguments), fullgraph=True, backend="aot_eager")
    assert fingerprint(compiled(*required_arguments(row))) == fingerprint(function(*required_arguments(row)))
