"""Checkpoints as people publish them, against the float models that they stand for."""

import copy
import json
import pickle
import zlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import decoders  # noqa: E402
import published  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402
from aiter_go._checkpoints.files import Folder  # noqa: E402
from aiter_go._nn.stacked import StackedExperts  # noqa: E402

LAYERS, DOWN, EXPERTS = "_proj$", "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts"
GPTQ, PACK_QUANTIZED = (
    (published.gptq, published.gptq_config),
    (published.pack_quantized, published.pack_quantized_config),
)
INT4 = {
    "gptq": (*GPTQ, {}),
    "gptq-v1-asymmetric": (*GPTQ, {"symmetric": False}),
    "gptq-v2-asymmetric": (*GPTQ, {"symmetric": False, "version": 2}),
    "gptq-channel": (*GPTQ, {"group": -1}),
    "gptq-act-order": (*GPTQ, {"act_order": 1}),
    "ct": (*PACK_QUANTIZED, {}),
    "ct-asymmetric-channel": (*PACK_QUANTIZED, {"symmetric": False, "group": -1}),
    "ct-act-order": (*PACK_QUANTIZED, {"symmetric": False, "act_order": 2}),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def floats(kind="llama", **changes):
    return tiny.model(kind, torch.float32, **changes)


def int4(name, folder, model=None):
    packer, config, options = INT4[name]
    model = model or floats(intermediate_size=96)
    return published.publish(model, folder, config(**options), {LAYERS: partial(packer, **options)})


def load(folder, **options):
    return aiter_go.from_pretrained(folder, **{"activations": False} | options)


def assert_runs_as(model, want, tolerance=1e-5):
    assert tiny.distance(tiny.logits(model), tiny.logits(want)) < tolerance


def assert_same_weights(model, want):
    got, want = (copy.deepcopy(model).dequantize().state_dict(), want.state_dict())
    assert got.keys() == want.keys()
    for key in want:
        torch.testing.assert_close(got[key].cpu(), want[key], rtol=1e-6, atol=0, msg=lambda text, key=key: key + text)


def assert_copies(model, folder, **options):
    """Saving and loading, pickling and the state dict change no bit of the logits."""
    aiter_go.save_pretrained(model, folder / "again", **options)
    again = load(folder / "again", device_map=model.device)
    twin = pickle.loads(pickle.dumps(again))
    twin.load_state_dict(model.state_dict())
    for other in (again, twin):
        ref.assert_same(tiny.logits(other), tiny.logits(model))
    return json.loads((folder / "again/config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", INT4)
def test_int4(name, folder, device):
    want = int4(name, folder)
    model = load(folder, device_map=device)
    assert [layer.format for layer in tiny.packed_layers(model).values()] == ["awq"] * 7
    assert_same_weights(model, want)
    assert_runs_as(model, want, 0.02)
    model = load(folder, device_map=device, dtype=torch.bfloat16)
    for layout in ("gptq", "compressed-tensors")[: 2 - ("act-order" in name)]:
        assert assert_copies(model, folder, layout=layout)["quant_method"] == layout


@pytest.mark.parametrize("name", ["gptq", "gptq-v2-asymmetric", "gptq-act-order", "ct", "ct-asymmetric-channel"])
def test_int4_is_written_as_it_was_read(name, folder, tmp_path):
    int4(name, folder)
    aiter_go.save_pretrained(load(folder), tmp_path / "new", layout="gptq" if "gptq" in name else "compressed-tensors")
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "new"))
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("orders", ["none", "by-expert", "some", "by-layer"])
def test_int4_experts(orders, folder, device):
    def packer(weight, name):
        seed = zlib.crc32((name if orders == "by-layer" else name.replace("gate_", "up_")).encode())
        is_sorted = orders != "none" and (orders != "some" or ".experts.1." in name)
        return published.gptq(weight, act_order=seed if is_sorted else None)

    packer.named = True
    want = published.publish(
        floats("qwen3_moe", moe_intermediate_size=64), folder, published.gptq_config(), {LAYERS: packer}
    )
    model = load(folder, device_map=device)
    assert isinstance(model.get_submodule(EXPERTS), StackedExperts) == (orders != "by-layer")
    assert_same_weights(model, want)
    assert_runs_as(model, want, 0.01)
    assert_copies(model, folder)
    blank = aiter_go.quantize_model(copy.deepcopy(want).to(device), "awq", group_size=32)
    blank.load_state_dict(model.state_dict())
    ref.assert_same(tiny.logits(blank), tiny.logits(model))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_optimize_keeps_act_order(kind, folder, device):
    int4("gptq-act-order", folder, floats(kind, moe_intermediate_size=64))
    fast, plain = decoders.pair(load(folder, device_map=device, dtype=torch.float16))
    inputs = {"input_ids": tiny.TOKENS.to(device), "attention_mask": torch.ones_like(tiny.TOKENS, device=device)}
    assert decoders.errors(fast, plain, inputs, 4).max() < 0.02


def test_act_order_needs_its_own_layout(folder, tmp_path):
    int4("ct-act-order", folder)
    with pytest.raises(ValueError, match="layout is 'awq', which cannot hold the model's act-order"):
        aiter_go.save_pretrained(load(folder), tmp_path / "new", layout="awq")
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors[f"{DOWN}.weight_g_idx"][:40] = 0
    with pytest.raises(ValueError, match=f"{DOWN}.weight_g_idx does not put 32 inputs in each group"):
        load(folder)


def test_int4_in_bytes(folder):
    def packer(weight):
        tensors, decoded = published.pack_quantized(weight)
        return {
            "weight": ref.unpack(tensors["weight_packed"]).char() - 8,
            "weight_scale": tensors["weight_scale"],
        }, decoded

    settings = published.pack_quantized_config() | {"format": "int-quantized"}
    want = published.publish(floats(), folder, settings, {LAYERS: packer})
    assert_same_weights(load(folder), want)
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors[f"{DOWN}.weight"][0, 0] = 8
    with pytest.raises(ValueError, match=f"{DOWN}.weight or its zero points have values beyond 4 bits"):
        load(folder)


def test_settings_that_transformers_stumbles_over(folder):
    model = floats(
        "nemotron_h",
        layers_block_type=["mamba", "attention"],
        mamba_num_heads=4,
        mamba_head_dim=16,
        n_groups=1,
        ssm_state_size=16,
        chunk_size=4,
    )
    changes = {"use_mtp": True, "time_step_limit": [0.0, 1e308]}
    want = published.publish(model, folder, published.MODELOPT, {LAYERS: published.modelopt}, **changes)
    (folder / "generation_config.json").unlink()
    assert load(folder).generate(tiny.TOKENS, max_new_tokens=1)[0, -1] == tiny.logits(want)[-1].argmax()


def test_autogptqs_files(folder):
    """Its config is a file of its own, and it gives each layer a bias."""
    want = int4("gptq", folder)
    with tiny.editing(folder / "config.json") as config:
        del config["quantization_config"]
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors[f"{DOWN}.bias"] = torch.zeros(64).half()
    assert_same_weights(load(folder), want)


def test_fp16_scales_serve_bf16_as_they_are(device):
    codes, scales, zeros = ref.random_awq(64, 256, 128, device)
    layer = aiter_go.QuantizedLinear.from_codes(codes, scales, "awq", zeros=zeros, dtype=torch.bfloat16)
    x = torch.eye(256, dtype=torch.bfloat16, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = layer(x)
    assert "aten::_to_copy" not in {event.name for event in profile.events()}
    assert y.equal(ref.decode_awq(codes, scales, zeros, torch.bfloat16).to(y.dtype))


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("FP8", {}),
        ("FP8_PER_CHANNEL_PER_TOKEN", {"block": (1, 64)}),
        ("FP8_PB_WO", {"block": (48, 48)}),
        ("MXFP8", {"block": (1, 32), "suffix": "weight_scale_inv", "dtype": torch.uint8}),
    ],
)
def test_fp8_beside_nvfp4(algorithm, options, folder, device, capsys):
    layers = {f"model.layers.0.self_attn.{leaf}_proj": {"quant_algo": algorithm, "group_size": 48} for leaf in "qkvo"}
    layers[EXPERTS] = {"quant_algo": "W4A16_NVFP4"}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    packers = {"attn.*_proj$": partial(published.fp8, **options), LAYERS: partial(published.modelopt, input_scale=None)}
    want = published.publish(floats("qwen3_moe"), folder, settings, packers)
    model = aiter_go.from_pretrained(folder, device_map=device)
    assert "Decoded 4 FP8 layers to float32" in capsys.readouterr().err
    assert isinstance(model.get_submodule(EXPERTS), StackedExperts)
    assert_same_weights(model, want)
    assert_runs_as(model, want)


def test_deepseek_v4(folder):
    sizes = {"vocab_size": 32, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "n_routed_experts": 4}
    config = transformers.AutoConfig.for_model("deepseek_v4", **sizes, num_experts_per_tok=2, mlp_layer_types=["moe"])
    blocks = partial(published.fp8, block=(128, 128), suffix="scale", dtype=torch.float8_e8m0fnu)
    want = published.publish(
        transformers.AutoModelForCausalLM.from_config(config),
        folder,
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
        {r"\.experts\.": published.deepseek_fp4, r"attn\.w|shared_experts": blocks},
        expert_dtype="fp4",
    )
    assert {"layers.0.attn.wo_a.scale", "layers.0.ffn.experts.3.w2.scale"} <= {
        key.removeprefix("model.") for key in load_file(folder / "model.safetensors")
    }
    model = load(folder)
    assert isinstance(model.get_submodule(EXPERTS), StackedExperts)
    assert_runs_as(model, want)


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("weight_scale", None, "weight_scale is missing"),
        ("weight_scale", torch.ones(3, 5), r"weight_scale has shape \[3, 5\], expected \[1, 1\] or"),
        ("weight_scale", torch.tensor(torch.inf), "weight_scale holds NaN or infinity"),
        ("weight", torch.ones(32, 64).to(torch.float8_e4m3fn), r"weight has shape \[32, 64\], expected \[64, 64\]"),
    ],
)
def test_damaged_fp8(suffix, value, message, folder):
    published.publish(floats(), folder, published.MODELOPT, {"down_proj": published.fp8, LAYERS: published.modelopt})
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors.pop(f"{DOWN}.{suffix}") if value is None else tensors.update({f"{DOWN}.{suffix}": value})
    with pytest.raises(ValueError, match=f"{DOWN}.{message}"):
        load(folder)


def test_pre_quant_scale(folder, device):
    def smoothed(weight):
        factors = 2.0 ** torch.randint(-1, 2, weight.shape[1:])
        tensors, decoded = published.modelopt(weight / factors)
        return tensors | {"pre_quant_scale": factors}, decoded * factors

    settings = published.MODELOPT | {"quant_algo": "NVFP4_AWQ"}
    want = published.publish(floats(), folder, settings, {"(o|down)_proj": smoothed, LAYERS: published.modelopt})
    model = load(folder, device_map=device)
    assert_runs_as(model, want)
    assert_same_weights(model, want)
    assert assert_copies(model, folder)["quant_method"] == "modelopt"


def test_activation_scales(folder):
    want = published.publish(floats("falcon"), folder, published.AUTOAWQ, {"dense|query": published.autoawq})
    scales = 2.0 ** torch.randint(-1, 2, (256,))
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors["transformer.h.0.mlp.act.scales"] = scales.half()
    want.transformer.h[0].mlp.dense_4h_to_h.weight.data /= scales
    model = load(folder)
    assert_runs_as(model, want, 0.005)
    assert_same_weights(model, want)
    assert_copies(model, folder)


@pytest.mark.parametrize("packed", ["embed_tokens|lm_head", "embed_tokens"])
@pytest.mark.parametrize("head", ["own", "tied"])
@pytest.mark.parametrize(
    ("settings", "packer"),
    [(published.MODELOPT, published.modelopt), (published.pack_quantized_config(), published.pack_quantized)],
    ids=["nvfp4", "int4"],
)
def test_packed_embeddings(settings, packer, packed, head, folder, device):
    model = floats(tie_word_embeddings=(packed, head) == ("embed_tokens", "tied"))
    want = published.publish(model, folder, settings, {packed: packer}, tie_word_embeddings=head == "tied")
    model = load(folder, device_map=device)
    table = model.get_input_embeddings()
    assert sum(tensor.nbytes for tensor in table.state_dict().values()) < 32 * 64
    torch.testing.assert_close(table(tiny.TOKENS.to(device)).cpu(), want.get_input_embeddings()(tiny.TOKENS))
    assert_runs_as(model, want, 0.01)
    assert_copies(model, folder, layout=settings["quant_method"])


def test_gptqs_embedding_is_transposed(folder):
    packers = {"embed": published.gptq_embedding, LAYERS: partial(published.gptq, version=2)}
    model = floats(vocab_size=64, tie_word_embeddings=True)
    want = published.publish(model, folder, published.gptq_config(version=2), packers)
    assert_same_weights(load(folder), want)


def test_packed_head_under_a_tied_config(folder):
    want = published.publish(
        floats(), folder, published.MODELOPT, {"lm_head": published.modelopt}, tie_word_embeddings=True
    )
    model = load(folder)
    model.tie_weights()
    assert list(tiny.packed_layers(model)) == ["lm_head"]
    assert_runs_as(model, want)
    assert_copies(model, folder)


def test_the_tensors_say_what_is_packed(folder):
    """AutoAWQ's "gate" is meant for routers, and is part of "gate_proj". No pattern names the float o_proj."""
    settings = published.AUTOAWQ | {"modules_to_not_convert": ["gate"]}
    want = published.publish(floats(), folder, settings, {"[^o]_proj$": published.autoawq})
    model = load(folder)
    assert len(tiny.packed_layers(model)) == 6
    assert_same_weights(model, want)


def test_the_index_says_which_shard_counts(folder):
    want = int4("gptq", folder)
    tensors, newer = load_file(folder / "model.safetensors"), f"{DOWN}.scales"
    save_file(tensors | {newer: 2 * tensors[newer]}, folder / "b.safetensors")
    save_file({newer: tensors[newer]}, folder / "a.safetensors")
    (folder / "model.safetensors").unlink()
    shards = dict.fromkeys(tensors, "b.safetensors") | {newer: "a.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_weights(load(folder), want)


def test_tensors_at_any_offset(tmp_path):
    """Other writers than safetensors' own neither sort nor align them."""
    tensors = {"a": torch.randn(2, 3), "b": torch.arange(3).byte(), "c": torch.randn(5), "d": torch.ones(0, 2)}
    tensors |= {"e": torch.tensor(7).byte(), "f": torch.tensor(0.5), "g": torch.randn(2)}
    header, data = {}, b""
    for name, tensor in tensors.items():
        dtype, offsets = "F32" if tensor.is_floating_point() else "U8", [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.numpy().tobytes()
    (tmp_path / "config.json").write_text("{}")
    for size in (1000, 1001):
        (tmp_path / "model.safetensors").write_bytes(
            size.to_bytes(8, "little") + json.dumps(header).ljust(size).encode() + data
        )
        got = {name: entry.mapped.clone() for name, entry in Folder(tmp_path).entries().items()}
        torch.testing.assert_close(got, tensors, rtol=0, atol=0)


def test_extras_are_dropped_and_the_class_is_found(folder):
    settings, packers = published.MODELOPT, {LAYERS: published.modelopt}
    want = published.publish(floats(), folder, settings, packers, architectures=["LLaMAForCausalLM"])
    weight = torch.randn(64, 64)
    extras = {"mtp.fc": {"weight": weight}, "mtp.o_proj": published.fp8(weight)[0]}
    extras["model.layers.1.mlp.experts.0.up_proj"] = published.modelopt(weight)[0]
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors |= {f"{layer}.{suffix}": x for layer, own in extras.items() for suffix, x in own.items()}
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp.*dropped, as LlamaForCausalLM does not use it"):
        assert_runs_as(load(folder), want)


@pytest.mark.parametrize("scale", [None, 0.0, torch.inf, torch.nan])
def test_unusable_input_scales(scale, folder):
    """An expert's neighbours follow it, so that they stay fused."""
    odd = partial(published.modelopt, input_scale=scale)
    packers = {r"experts\.2\.down|o_proj": odd, LAYERS: published.modelopt}
    published.publish(floats("qwen3_moe"), folder, published.MODELOPT, packers)
    with pytest.warns(UserWarning, match=r"experts\.2\.down_proj\.input_scale.*float activations"):
        model = aiter_go.from_pretrained(folder)
    assert [layer.activations for layer in tiny.packed_layers(model).values()] == [True, True, True, False]
    experts = model.get_submodule(EXPERTS)
    assert isinstance(experts, StackedExperts) and not experts[0]["up_proj"].activations
    assert tiny.logits(model).isfinite().all()


@pytest.mark.parametrize("lost", ["down_proj.qweight", "down_proj.qzeros", "gate_proj.", ""])
def test_a_missing_expert_is_named(lost, folder):
    int4("gptq", folder, floats("qwen3_moe"))
    with tiny.editing(folder / "model.safetensors") as tensors:
        for key in [key for key in tensors if key.startswith(f"{EXPERTS}.2.{lost}")]:
            del tensors[key]
    with pytest.raises(ValueError, match=f"{EXPERTS}.2.{lost}.* is missing"):
        load(folder)


@pytest.mark.parametrize(("change", "message"), [({"bits": 3}, "bits is 3"), ({"rotation": "hadamard"}, "rotation is")])
def test_the_config_is_judged_before_the_weights(change, message, folder):
    int4("gptq", folder)
    (folder / "model.safetensors").unlink()
    with tiny.editing(folder / "config.json") as config:
        config["quantization_config"] |= change
    with pytest.raises(ValueError, match=message):
        load(folder)
