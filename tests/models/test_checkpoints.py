"""from_pretrained, save_pretrained and the commands, on tiny transformers models."""

import copy
import json
import os
import pickle
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402
from aiter_go import _cli  # noqa: E402

KEPT = sorted(folder.name for folder in tiny.CHECKPOINTS.iterdir() if folder.is_dir())
LAYOUTS = [
    ("mxfp4", False, None),
    ("mxfp4", True, "quark"),
    ("nvfp4", False, "modelopt"),
    ("nvfp4", True, "compressed-tensors"),
    ("awq", False, None),
]


def quantized(format="mxfp4", activations=False, kind="llama", **changes):
    calibrate = tiny.logits if format == "nvfp4" and activations else None
    return aiter_go.quantize_model(tiny.model(kind, **changes), format, activations=activations, calibrate=calibrate)


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", KEPT)
def test_kept_checkpoints(name, tmp_path):
    expected = json.loads((tiny.CHECKPOINTS / name / "expected.json").read_text())
    model = aiter_go.from_pretrained(tiny.CHECKPOINTS / name)
    assert tiny.digest(tiny.decoded(model)) == expected["weights"]
    for layer in tiny.packed_layers(model).values():
        assert (layer.format, layer.activations) == (expected["format"], expected["activations"])

    if "act-order" in name:  # written in another form: as GPTQ, with zero points of version 2
        aiter_go.save_pretrained(model, tmp_path)
        assert tiny.digest(tiny.decoded(aiter_go.from_pretrained(tmp_path))) == expected["weights"]
        return
    layout = re.search("compressed-tensors|quark|modelopt|awq|gpt-oss|gptq", name)[0]
    aiter_go.save_pretrained(model, tmp_path, layout=layout)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny.CHECKPOINTS / name, tmp_path))
    assert before.keys() == after.keys()
    for key in before:
        ulp = 2**-23 if key.endswith("input_global_scale") else 0
        torch.testing.assert_close(after[key].float(), before[key].float(), rtol=ulp, atol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("format", "activations", "layout"), LAYOUTS)
def test_round_trip_in_shards(kind, format, activations, layout, tmp_path):
    model = quantized(format, activations, kind, tie_word_embeddings=True)
    aiter_go.save_pretrained(model, tmp_path, layout=layout, max_shard_size=3000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    loaded = aiter_go.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert tiny.packed_layers(loaded).keys() == tiny.packed_layers(model).keys()
    for other in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        ref.assert_same(tiny.logits(other), tiny.logits(model))


def test_on_a_device(device, tmp_path):
    """The sizes are those of the layers' tests, whose kernels are compiled already."""
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
    tiny.model(**sizes).save_pretrained(tmp_path / "floats")
    model = aiter_go.from_pretrained(tmp_path / "floats", "mxfp4", skip=["q_proj", "o_proj"], device_map=device)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}
    aiter_go.save_pretrained(model, tmp_path / "packed")
    on_cpu = aiter_go.from_pretrained(tmp_path / "packed")
    assert tiny.distance(tiny.logits(model), tiny.logits(on_cpu)) < 0.1
    ref.assert_same(tiny.logits(on_cpu.to(device)), tiny.logits(model))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "falcon", "mixtral"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "awq"])
def test_quantizing_while_loading(kind, format, tmp_path):
    model = tiny.model(kind, torch.float32)
    model.save_pretrained(tmp_path, max_shard_size=20000)
    loaded = aiter_go.from_pretrained(tmp_path, format, dtype=torch.float32)
    aiter_go.quantize_model(model, format)
    ref.assert_same(tiny.logits(loaded), tiny.logits(model))
    assert type(loaded.lm_head) is torch.nn.Linear and len(tiny.packed_layers(loaded)) >= 4


def test_gpt_oss_equals_its_decoded_model():
    packed = aiter_go.from_pretrained(tiny.CHECKPOINTS / "gpt-oss", dtype=torch.float32)
    plain = transformers.AutoModelForCausalLM.from_config(packed.config)
    state, prefix = packed.state_dict(), "model.layers.0.mlp.experts"
    for name in ("gate_up_proj", "down_proj"):
        layers = [expert[name] for expert in packed.get_submodule(prefix)]
        state[f"{prefix}.{name}"] = torch.stack([layer.dequantize().T for layer in layers])
        state[f"{prefix}.{name}_bias"] = load_file(tiny.CHECKPOINTS / "gpt-oss/model.safetensors")[
            f"{prefix}.{name}_bias"
        ]
    assert not plain.load_state_dict(state, strict=False).missing_keys
    assert tiny.distance(tiny.logits(packed), tiny.logits(plain.eval())) < 1e-5


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_stored_one_by_one(kind, tmp_path):
    tiny.model(kind, torch.float32).save_pretrained(tmp_path / "floats")
    shutil.copytree(tmp_path / "floats", tmp_path / "packed")
    files = [tmp_path / name / "model.safetensors" for name in ("floats", "packed")]
    with tiny.editing(files[0]) as floats, tiny.editing(files[1]) as packed:
        for key in [key for key in floats if ".experts." in key]:
            packed[key], packed[f"{key}_scale"] = map(ref.u8, ref.quantize_mxfp4(floats[key]))
            floats[key] = ref.decode_mxfp4(packed[key], packed[f"{key}_scale"]).float()
    with tiny.editing(tmp_path / "packed/config.json") as config:
        donor = json.loads((tiny.CHECKPOINTS / "quark-mxfp4/config.json").read_text())
        config["quantization_config"] = donor["quantization_config"]
    model = aiter_go.from_pretrained(tmp_path / "packed", activations=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert (
        not list(model.model.layers[0].mlp.experts.parameters())
        and tiny.distance(tiny.logits(model), tiny.logits(plain)) < 1e-5
    )
    aiter_go.save_pretrained(model, tmp_path / "again", layout="quark")
    assert load_file(tmp_path / "again/model.safetensors").keys() == packed.keys()
    ref.assert_same(
        tiny.logits(pickle.loads(pickle.dumps(aiter_go.from_pretrained(tmp_path / "again")))), tiny.logits(model)
    )


def test_mixed_formats_and_the_head(tmp_path):
    model = aiter_go.quantize_model(tiny.model(), "nvfp4", skip="mlp")
    aiter_go.quantize_model(model, "mxfp4", activations=True, head=True)
    with pytest.raises(ValueError, match="layout is 'quark', expected 'compressed-tensors' or 'modelopt'"):
        aiter_go.save_pretrained(model, tmp_path / "new", layout="quark")
    assert not (tmp_path / "new").exists()
    model.save_pretrained(tmp_path)  # transformers' own method
    loaded = aiter_go.from_pretrained(tmp_path)
    assert loaded.lm_head.format == "mxfp4"
    ref.assert_same(tiny.logits(loaded), tiny.logits(model))


@pytest.mark.parametrize(("kind", "changes"), [("llama", {"intermediate_size": 41}), ("gpt2", {"n_inner": 41})])
def test_ragged_layers_are_saved_as_floats(kind, changes, tmp_path):
    model = quantized(kind=kind, **changes)
    with pytest.warns(UserWarning, match=r"mlp\.(down|c)_proj decoded"):
        aiter_go.save_pretrained(model, tmp_path)
    assert tiny.distance(tiny.logits(aiter_go.from_pretrained(tmp_path)), tiny.logits(model)) < 0.01


def test_models_that_cannot_be_saved(tmp_path):
    uncalibrated = aiter_go.quantize_model(tiny.model(), "nvfp4", activations=True)
    for model, message in ((uncalibrated, "no input scale"), (tiny.model(), "no QuantizedLinear")):
        with pytest.raises(ValueError, match=message):
            aiter_go.save_pretrained(model, tmp_path)
    with pytest.raises(TypeError, match="model is a Sequential"):
        aiter_go.save_pretrained(torch.nn.Sequential(), tmp_path)
    assert not contents(tmp_path)


def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    aiter_go.save_pretrained(quantized("nvfp4"), tmp_path, layout="modelopt", max_shard_size=15000)
    (tmp_path / "notes.txt").write_text("mine")
    before, model, replace = contents(tmp_path), quantized(), os.replace

    class FullDisk:
        def save_pretrained(self, folder):
            raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        aiter_go.save_pretrained(model, tmp_path, tokenizer=FullDisk())
    assert contents(tmp_path) == before
    for failing in range(len(before) - 1 + 3):  # the old files leave, and three arrive
        moves = iter(range(100))

        def interrupted(source, target, moves=moves, failing=failing):
            replace(source, target)
            if next(moves) == failing:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            aiter_go.save_pretrained(model, tmp_path)
        assert contents(tmp_path) == before
    aiter_go.save_pretrained(model, tmp_path)
    assert contents(tmp_path).keys() == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}


def test_generate_and_pipeline():
    model = aiter_go.from_pretrained(tiny.CHECKPOINTS / "saved-compressed-tensors-nvfp4").float()
    tokens = model.generate(tiny.TOKENS, max_new_tokens=4, do_sample=False)
    assert tokens[0, 8] == tiny.logits(model)[-1].argmax()
    assert tokens.equal(model.generate(tiny.TOKENS, max_new_tokens=4, do_sample=False, cache_implementation="static"))
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tiny.tokenizer(), device="cpu")
    (result,) = pipeline(
        tiny.tokenizer().decode(tiny.TOKENS[0]), max_new_tokens=4, do_sample=False, return_tensors=True
    )
    assert result["generated_token_ids"] == tokens[0].tolist()


@pytest.mark.parametrize(
    ("format", "activations", "kind"), [(*row[:2], "llama") for row in LAYOUTS] + [("mxfp4", False, "gpt2")]
)
def test_lora_learns(format, activations, kind, tmp_path):
    peft = pytest.importorskip("peft")
    base = quantized(format, activations, kind)
    fresh, weights = copy.deepcopy(base), tiny.digest(tiny.decoded(base))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02), []
    for _ in range(15):
        loss = model(tiny.TOKENS, labels=tiny.TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.4 * losses[0]
    model.save_pretrained(tmp_path)
    ref.assert_same(tiny.logits(peft.PeftModel.from_pretrained(fresh, tmp_path)), tiny.logits(model))
    assert tiny.digest(tiny.decoded(model.unload())) == weights


def command(*words):
    return _cli.main([*map(str, words), "--device", "cpu"])


def test_commands(tmp_path, capsys):
    floats, out, text = tmp_path / "floats", tmp_path / "out", tmp_path / "text.txt"
    tiny.model().save_pretrained(floats)
    tiny.tokenizer().save_pretrained(floats)
    text.write_text("w1 w2 w3 w4 w5")
    assert command("quantize", floats, out, "--activations", "--calibration", text, "--layout", "modelopt") == 0
    model = aiter_go.from_pretrained(out)
    assert model.model.layers[0].mlp.down_proj.input_scale > 0
    for folder, expected in ((out, model), (floats, aiter_go.from_pretrained(floats, "nvfp4"))):
        capsys.readouterr()
        assert command("generate", folder, "w3 w1", "--max-new-tokens", 5) == 0
        tokens = expected.generate(tiny.TOKENS[:, :2], max_new_tokens=5, do_sample=False)[0]
        assert capsys.readouterr().out.split() == tiny.tokenizer().decode(tokens, skip_special_tokens=True).split()

    for words, message in [
        (("quantize", floats, floats), "MODEL's own folder"),
        (("quantize", floats, text), "a file"),
        (("quantize", out, tmp_path / "other"), "quantized already"),
        (("quantize", floats, out, "--activations"), "--calibration"),
        (("quantize", floats, out, "--format", "awq", "--layout", "quark"), "'awq' or 'gptq' for layers in awq"),
        (("generate", out, ""), "PROMPT has 0 tokens"),
        (("generate", tiny.CHECKPOINTS / "autoawq", "w1"), "has no tokenizer"),
        (("generate", tmp_path, "w1"), "config.json is missing"),
    ]:
        with pytest.raises(SystemExit) as stop:
            command(*words)
        assert stop.value.code == 2 and message in capsys.readouterr().err
