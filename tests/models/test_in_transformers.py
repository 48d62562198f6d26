"""Packed models through transformers' own `from_pretrained`, and through what is built on it."""

import contextlib
import copy
import importlib.util
import inspect
import json
import pickle
import subprocess
import sys

import pytest
import torch

import aiter_go

transformers = pytest.importorskip("transformers")

from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification  # noqa: E402

import tiny  # noqa: E402

MAKER_ABSENT = importlib.util.find_spec("compressed_tensors") is None
CHECKPOINTS = ["autoawq", "compressed-tensors-nvfp4", "modelopt-nvfp4", "quark-mxfp4"]


@pytest.fixture
def installed(monkeypatch):
    from aiter_go._integrations.transformers import loading

    for holder, name in (
        (transformers.PreTrainedModel, "from_pretrained"),
        (loading.AutoQuantizationConfig, "from_dict"),
        (loading.modeling_utils, "get_hf_quantizer"),
    ):
        monkeypatch.setattr(holder, name, inspect.getattr_static(holder, name))
    loading.install.cache_clear()
    aiter_go.install_in_transformers()
    aiter_go.install_in_transformers()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of a float model, and of the same in NVFP4."""
    floats, packed = tmp_path_factory.mktemp("floats"), tmp_path_factory.mktemp("packed")
    torch.manual_seed(0)
    model = tiny.model()
    model.save_pretrained(floats, max_shard_size="20KB")
    aiter_go.save_pretrained(aiter_go.quantize_model(model, "nvfp4"), packed, tokenizer=tiny.tokenizer())
    return floats, packed


def same(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification])
@pytest.mark.parametrize("format", ["nvfp4", "awq"])
def test_quantizing_while_loading(auto, format, folders, device):
    config = aiter_go.QuantizationConfig(format, skip=iter(["o_proj"]))
    got = auto.from_pretrained(folders[0], quantization_config=config, device_map=device)
    want = aiter_go.quantize_model(auto.from_pretrained(folders[0], device_map=device), format, skip="o_proj")
    assert len(tiny.packed_layers(got)) == 6
    assert got.state_dict().keys() == want.state_dict().keys()
    same(got.base_model, want.base_model)
    assert got(tiny.TOKENS.to(device))[0].isfinite().all()


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_model_quantized_while_loading_saves_and_pickles(kind, tmp_path):
    tiny.model(kind).save_pretrained(tmp_path / "floats")
    config = aiter_go.QuantizationConfig("mxfp4", skip="self_attn" if kind == "gpt_oss" else ())
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "floats", quantization_config=config)
    same(model, aiter_go.from_pretrained(tmp_path / "floats", "mxfp4", skip=config.skip))
    same(pickle.loads(pickle.dumps(model)), model)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(tiny.logits(aiter_go.from_pretrained(tmp_path / "packed")), tiny.logits(model))


def test_quantizing_a_checkpoint_that_is_a_pickle(tmp_path):
    model = tiny.model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    got = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=aiter_go.QuantizationConfig("nvfp4"))
    same(got, aiter_go.quantize_model(model, "nvfp4"))


def test_bad_configs(folders):
    with pytest.raises(ValueError, match="format is 'int3'"):
        aiter_go.QuantizationConfig("int3")
    with pytest.raises(ValueError, match="matches no module"):
        AutoModel.from_pretrained(folders[0], quantization_config=aiter_go.QuantizationConfig(skip="nothing"))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_makers_checkpoint_opens(name, installed):
    want = aiter_go.from_pretrained(tiny.CHECKPOINTS / name)
    got = AutoModelForCausalLM.from_pretrained(tiny.CHECKPOINTS / name, dtype=want.dtype)
    same(got, want)
    assert torch.equal(tiny.logits(got), tiny.logits(want))


@pytest.mark.parametrize("name", [*CHECKPOINTS, "gpt-oss"])
def test_a_tool_may_pass_on_the_checkpoints_own_config(name, installed):
    """As lm-eval does."""
    folder = tiny.CHECKPOINTS / name
    settings = transformers.AutoConfig.from_pretrained(folder).quantization_config
    config = transformers.quantizers.AutoQuantizationConfig.from_dict(settings)
    assert config.quant_method == settings["quant_method"]
    want = aiter_go.from_pretrained(folder)
    same(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=want.dtype), want)


def test_another_config_asks_for_transformers_own_layers(installed):
    parsed = transformers.quantizers.AutoQuantizationConfig.from_dict({"quant_method": "mxfp4", "dequantize": True})
    for config in (transformers.Mxfp4Config(dequantize=True), parsed):
        model = AutoModelForCausalLM.from_pretrained(tiny.CHECKPOINTS / "gpt-oss", quantization_config=config)
        assert model.model.layers[0].mlp.experts.down_proj.is_floating_point()


def test_other_tasks_get_a_new_head_but_no_other_tensor_is_made_up(installed, folders, tmp_path):
    want = aiter_go.from_pretrained(folders[1])
    same(transformers.LlamaModel.from_pretrained(folders[1]), want.model)
    classifier, report = AutoModelForSequenceClassification.from_pretrained(
        folders[1], num_labels=3, output_loading_info=True
    )
    same(classifier.model, want.model)
    assert set(report["missing_keys"]) == {"score.weight"}
    assert classifier(tiny.TOKENS).logits.shape == (1, 3)

    aiter_go.save_pretrained(want, tmp_path)
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(ValueError, match=r"norm\.weight is missing"):
        AutoModel.from_pretrained(tmp_path)


def test_other_checkpoints_stay_with_transformers(installed, folders, tmp_path):
    assert not tiny.packed_layers(AutoModelForCausalLM.from_pretrained(folders[0]))
    tiny.model().save_pretrained(tmp_path)
    with tiny.editing(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    with pytest.raises(ImportError, match="bitsandbytes"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_pipelines_and_adapters(installed, folders, tmp_path):
    peft = pytest.importorskip("peft")
    base = aiter_go.from_pretrained(folders[1])
    tokens = base.generate(tiny.TOKENS[:, :2], max_new_tokens=4)[0].tolist()
    generator = transformers.pipeline("text-generation", model=str(folders[1]), device="cpu")
    assert tiny.packed_layers(generator.model)
    assert (
        generator("w3 w1", max_new_tokens=4, do_sample=False, return_tensors=True)[0]["generated_token_ids"] == tokens
    )

    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(base, lora).eval()
    adapted.save_pretrained(tmp_path)
    for auto in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        model = auto.from_pretrained(tmp_path)
        assert len(tiny.packed_layers(model)) == 7
        assert tiny.distance(tiny.logits(model), tiny.logits(adapted)) < 0.02  # transformers casts the adapter to bf16


def test_the_option_of_run_and_nothing_without_it(folders, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing, sys, transformers\n"
        "def load():\n"
        "    return transformers.AutoModel.from_pretrained(sys.argv[1]).layers[0].mlp.up_proj.format\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(load(), pool.apply(load), sys.argv[2])\n"
    )
    command = [sys.executable, "-m", "aiter_go", "run", "--transformers", script, folders[1], "--transformers"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "nvfp4 nvfp4 --transformers\n"

    with pytest.raises(ImportError, match=r"compressed.tensors") if MAKER_ABSENT else contextlib.nullcontext():
        assert not tiny.packed_layers(AutoModel.from_pretrained(folders[1]))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "llama4_text"])
def test_dequantize_and_num_parameters(kind, tmp_path):
    floats = tiny.model(kind)
    model = aiter_go.quantize_model(copy.deepcopy(floats), "nvfp4")
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == floats.num_parameters(**options)
    assert model.num_parameters(only_trainable=True) == sum(each.numel() for each in model.parameters())

    before = tiny.logits(model)
    assert model.dequantize() is model
    assert [type(module) for module in model.modules()] == [type(module) for module in floats.modules()]
    assert tiny.distance(tiny.logits(model), before) < 0.02
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    same(AutoModelForCausalLM.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_makers_checkpoint_dequantizes(name, tmp_path):
    model = aiter_go.from_pretrained(tiny.CHECKPOINTS / name, activations=False)
    before, count = tiny.logits(model), model.num_parameters()
    model.dequantize(torch.float32).save_pretrained(tmp_path)
    floats = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (floats.dtype, floats.num_parameters()) == (torch.float32, count)
    assert tiny.distance(tiny.logits(floats), before) < 0.03


def test_a_diffusers_model_refuses_to_save(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def build():
        return diffusers.PriorTransformer(2, 16, num_layers=1, embedding_dim=32, num_embeddings=2)

    model = build()
    aiter_go.quantize_model(model.transformer_blocks)
    with pytest.raises(ValueError, match="save its state_dict"):
        model.save_pretrained(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()
    again = build()
    aiter_go.quantize_model(again.transformer_blocks)
    again.load_state_dict(model.state_dict())
    same(again, model)
    build().save_pretrained(tmp_path / "floats")
    assert (tmp_path / "floats" / "config.json").exists()
