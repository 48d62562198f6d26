"""Checkpoints that are damaged, unusual, or need something that we lack."""

import json
import shutil

import pytest
import torch

pytest.importorskip("transformers")

import aiter_go
import reference as ref
import tiny

CT, CT_MX, MODELOPT, QUARK = "compressed-tensors-nvfp4", "compressed-tensors-mxfp4", "modelopt-nvfp4", "quark-mxfp4"
LAYER = "model.layers.0.mlp.down_proj"
INDEX = "model.safetensors.index.json"
ONE = torch.ones(1)


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(tiny.CHECKPOINTS / name, tmp_path / name)


@pytest.fixture
def sharded(tmp_path):
    aiter_go.save_pretrained(aiter_go.quantize_model(tiny.model()), tmp_path / "model", max_shard_size=8000)
    return tmp_path / "model"


def assert_refused(folder, *words, error=ValueError, **options):
    with pytest.raises(error) as caught:
        aiter_go.from_pretrained(folder, **options)
    assert all(word in str(caught.value) for word in words), caught.value


def assert_loads_as(folder, name):
    want = tiny.logits(aiter_go.from_pretrained(tiny.CHECKPOINTS / name))
    ref.assert_same(tiny.logits(aiter_go.from_pretrained(folder)), want)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        (CT, "quant_method", "bitsandbytes", "quant_method is 'bitsandbytes'"),
        (CT, "quant_method", "fp8", "expert_dtype is None"),
        (CT, "transform_config", {"config_groups": {"v": {"apply": [{"location": "input"}]}}}, "run-time rotation"),
        (CT, "sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        (CT, "config_groups.*.weights.actorder", "group", "actorder is 'group'"),
        (CT, "config_groups.*.weights.actorder", True, "actorder is True"),
        (CT, "config_groups.*.format", "int-quantized", "format is 'int-quantized'"),
        (CT, "config_groups.*.format", "pack-quantized", "weights.type is 'float'"),
        (CT, "config_groups.*.input_activations.num_bits", 6, "input_activations.num_bits is 6"),
        (CT, "config_groups", [], "malformed"),
        (CT, "ignore", ["re:("], "malformed"),
        (CT, "ignore", "lm_head", "expected a list"),
        (QUARK, "export.weight_format", "fake_quantized", "fake_quantized"),
        (QUARK, "global_quant_config.weight.dtype", "mx", "weight.dtype is 'mx'"),
        (QUARK, "global_quant_config.weight", [{}, {}], "two-level"),
        (QUARK, "global_quant_config.input_tensors.dtype", "fp6_e3m2", "fp6_e3m2"),
        (QUARK, "global_quant_config.weight.dtype", "fp8_e4m3", "no layer has 4-bit weights"),
        (QUARK, "global_quant_config.bias", {"dtype": "int8"}, "bias is"),
        (QUARK, "layer_quant_config", {"*": {"weight": {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        (QUARK, "global_quant_config.output_tensors", {"dtype": "fp4"}, "output_tensors is"),
        (MODELOPT, "quant_algo", "NVFP4_SVD", "NVFP4_SVD"),
        (MODELOPT, "quant_algo", "FP8", "no layer has 4-bit weights"),
        ("autoawq", "version", "GEMV", "version is 'GEMV'"),
        ("autoawq", "backend", "llm-awq", "llm-awq"),
        ("autoawq", "bits", 8, "bits is 8"),
        ("autoawq", "zero_point", False, "zero_point is False"),
        ("autoawq", "pack_method", "order", "pack_method"),
        ("autoawq", "group_size", "32", "group_size is '32'"),
        (MODELOPT, "quant_method", "awq", "no tensor is packed"),
    ],
)
def test_configs_refused_by_name(copy, name, path, value, message):
    folder = copy(name)
    with tiny.editing(folder / "config.json") as config:
        *parents, key = path.split(".")
        holder = config["quantization_config"]
        for parent in parents:
            holder = next(iter(holder.values())) if parent == "*" else holder[parent]
        holder[key] = value
    assert_refused(folder, "config.json", message)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        (QUARK, f"{LAYER}.input_rotation", ONE, "rotation"),
        (CT, f"{LAYER}.weight_g_idx", ONE, "no place"),
        (MODELOPT, f"{LAYER}.pre_quant_scale", ONE, "expected [64]"),
        (MODELOPT, f"{LAYER}.svdquant_lora_a", ONE, "no place"),
        ("autoawq", "model.layers.0.mlp.act.scales", ONE, "activation scales"),
        (MODELOPT, f"{LAYER}.input_scale", torch.ones(2), "shape [2]"),
        (MODELOPT, f"{LAYER}.weight_scale_2", torch.tensor(torch.nan), "expected a positive"),
        (CT, f"{LAYER}.weight_global_scale", 0 * ONE, "expected a positive"),
        (QUARK, f"{LAYER}.weight", None, "missing"),
        (QUARK, f"{LAYER}.weight_scale", None, "missing"),
        (QUARK, f"{LAYER}.weight_scale", torch.ones(64, 2), "dtype torch.float32"),
        (CT_MX, f"{LAYER}.weight_packed", torch.ones(32, 64, dtype=torch.uint8), "expected [64, 32]"),
        (CT_MX, f"{LAYER}.weight_zero_point", ONE, "no place"),
        (CT_MX, "model.norm.weight", None, "missing"),
        (CT_MX, "model.norm.weight", ONE, "expected [64]"),
        (CT_MX, "lm_head.weight", torch.ones(32, 64).to(torch.float8_e4m3fn), "expected floats"),
        (CT_MX, "model.layers.0.self_attn.q_proj.bias", None, "missing"),
        ("autoawq", f"{LAYER}.qzeros", torch.ones(1, 8, dtype=torch.int32), "expected [2, 8]"),
        ("gpt-oss", "model.layers.0.mlp.experts.down_proj_scales", torch.ones(4, 64, 2, dtype=torch.uint8), "shape"),
    ],
)
def test_tensors_refused_by_name(copy, name, key, value, message):
    folder = copy(name)
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors.pop(key) if value is None else tensors.update({key: value})
    assert_refused(folder, "model.safetensors", key, message)


def test_kv_cache_scales_are_dropped_with_a_notice(copy):
    folder = copy(MODELOPT)
    with tiny.editing(folder / "model.safetensors") as tensors:
        for suffix in ("k_proj.k_scale", "v_proj.output_scale", "v_scale", "k_proj.k_bias"):
            tensors[f"model.layers.0.self_attn.{suffix}"] = 7 * ONE
    with pytest.warns(UserWarning, match="3 more KV cache scales"):
        assert_loads_as(folder, MODELOPT)


def test_typed_fp4_tensors(copy):
    folder = copy(QUARK)
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors[f"{LAYER}.weight"] = tensors[f"{LAYER}.weight"].view(torch.float4_e2m1fn_x2)
        tensors[f"{LAYER}.weight_scale"] = tensors[f"{LAYER}.weight_scale"].view(torch.float8_e8m0fnu)
    assert_loads_as(folder, QUARK)


def test_modelopts_own_file_suffices(copy):
    folder = copy(MODELOPT)
    with tiny.editing(folder / "config.json") as config:
        del config["quantization_config"]
    assert_loads_as(folder, MODELOPT)
    (folder / "hf_quant_config.json").unlink()
    assert_refused(folder, "has no quantization_config")
    assert_refused(folder, "down_proj.weight has dtype torch.uint8", format="mxfp4")


def test_weights_only_on_request():
    model = aiter_go.from_pretrained(tiny.CHECKPOINTS / CT, activations=False)
    assert not any(layer.activations for layer in tiny.packed_layers(model).values())
    with pytest.warns(UserWarning, match="input_global_scale and 4 more is missing.*float activations"):
        model = aiter_go.from_pretrained(tiny.CHECKPOINTS / "saved-compressed-tensors-nvfp4", activations=True)
    assert not any(layer.activations for layer in tiny.packed_layers(model).values())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(sharded, encoding):
    want = tiny.logits(aiter_go.from_pretrained(sharded))
    for file in sharded.glob("*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    ref.assert_same(tiny.logits(aiter_go.from_pretrained(sharded)), want)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[]",
        "[" * 100000,
        '{"a": 1, "a": 2}',
        '{"model_type": "mine"}',
        '{"model_type": "gpt2", "n_layer": 1000000000}',
    ],
    ids=lambda text: text[:24],
)
def test_broken_config(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert_refused(tmp_path, "config.json", format="mxfp4")


@pytest.mark.parametrize(("name", "limit"), [("config.json", "16 MiB"), (INDEX, "128 MiB")])
def test_huge_files(sharded, name, limit):
    with (sharded / name).open("ab") as file:
        file.truncate(1 << 33)
    assert_refused(sharded, name, limit)


def test_damaged_shards(sharded):
    index = json.loads((sharded / INDEX).read_text())["weight_map"]
    file = sharded / index[f"{LAYER}.weight_packed"]
    whole = file.read_bytes()
    header = json.loads(whole[8 : 8 + int.from_bytes(whole[:8], "little")])
    last = max((entry["data_offsets"], name) for name, entry in header.items() if name != "__metadata__")[1]
    for content, message in [
        (whole[:-1], f"truncated in tensor {last}"),
        (whole[:20], "truncated"),
        (b"", "truncated"),
    ]:
        file.write_bytes(content)
        assert_refused(sharded, file.name, message)
    file.write_bytes(whole)
    with tiny.editing(file) as tensors:
        del tensors[last]
    assert_refused(sharded, file.name, last, "missing")
    file.unlink()
    assert_refused(sharded, file.name, "lists it for tensor", error=FileNotFoundError)


def test_an_index_stays_in_its_folder(sharded):
    outside = shutil.copy(next(sharded.glob("*.safetensors")), sharded.parent / "outside.safetensors")
    for target in ("../outside.safetensors", str(outside), "..\\outside.safetensors", "weights.bin", 7):
        with tiny.editing(sharded / INDEX) as index:
            index["weight_map"]["lm_head.weight"] = target
        assert_refused(sharded, INDEX, "lm_head.weight", "beside it")


def test_pickles_are_never_read(copy):
    folder = copy(QUARK)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "model.safetensors is missing", "never pickles", error=FileNotFoundError)
