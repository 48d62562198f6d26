"""peft's adapters over packed layers and experts, against the same adapters over the decoded weights."""

import copy
import importlib
import sys

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import aiter_go  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402
from aiter_go._imports import Watcher  # noqa: E402
from aiter_go._integrations import peft as integration  # noqa: E402
from aiter_go._nn import mixtures  # noqa: E402
from aiter_go._nn.stacked import StackedExperts  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*(missing adapter keys|no parameter was matched)")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def quantized(kind, format="mxfp4", device="cpu", **options):
    model = tiny.model(kind, torch.float32 if device == "cpu" else torch.bfloat16).to(device)
    return aiter_go.quantize_model(model, format, verbose=False, **options)


def with_float_experts(model):
    mixtures.restore_floats(model := copy.deepcopy(model))
    return model


def trained(model, **config):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **config)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.2)
    return model


def is_stacked(model):
    return bool(mixtures.names_of(model, StackedExperts))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
        ("deepseek_v3", {"target_modules": r".*\.(gate|up|down)_proj"}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": BOTH}),
        ("llama4_text", {"target_modules": ["down_proj"], "target_parameters": BOTH}),
        ("llama4_text", {"target_modules": ["down_proj"]}),
        ("nemotron_h", {"target_modules": [], "target_parameters": ["experts.up_proj"]}),
    ],
)
def test_an_adapter_of_the_float_model_fits(device, kind, config, tmp_path):
    packed, tolerance = quantized(kind, device=device), 1e-4 if device == "cpu" else 0.05
    floats, base = trained(with_float_experts(packed), **config), tiny.logits(packed)
    floats.save_pretrained(tmp_path)
    (direct := copy.deepcopy(packed)).load_adapter(str(tmp_path))
    assert tiny.distance(tiny.logits(direct), tiny.logits(floats)) < tolerance
    model = peft.PeftModel.from_pretrained(packed, tmp_path, is_trainable=True).eval()
    assert is_stacked(model) and tiny.distance(tiny.logits(floats), base) > 0.05
    assert tiny.distance(tiny.logits(model), tiny.logits(floats)) < tolerance
    with model.disable_adapter():
        assert tiny.distance(tiny.logits(model), base) < tolerance
    for each in (model, floats):
        each(tiny.TOKENS.to(device), labels=tiny.TOKENS.to(device)).loss.backward()
    gradients = [{name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (model, floats)]
    assert gradients[0].keys() == gradients[1].keys()
    assert all(tiny.distance(gradients[0][name], want) < 4 * tolerance for name, want in gradients[1].items())


@pytest.mark.parametrize(
    ("kind", "config", "stays_stacked"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, True),
        ("qwen3_moe", {"target_modules": ["up_proj"]}, False),
        ("qwen3_moe", {"target_modules": ["down_proj"], "lora_dropout": 0.1}, False),
        ("mixtral", {"target_modules": r".*experts\.\d+\.w[123]"}, False),
        ("mixtral", {"target_modules": ["experts.1.w1", "experts.1.w3"]}, False),
        ("gpt_oss", {"target_modules": "all-linear"}, False),
        ("nemotron_h", {"target_modules": "all-linear"}, False),
    ],
)
def test_an_adapter_over_packed_experts_reloads(kind, config, stays_stacked, tmp_path):
    base = quantized(kind)
    model = trained(copy.deepcopy(base), **config)
    assert is_stacked(model) == stays_stacked and tiny.distance(tiny.logits(model), tiny.logits(base)) > 0.02
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert tiny.distance(tiny.logits(again), tiny.logits(model)) < 1e-5
    assert is_stacked(again.unload())
    ref.assert_same(tiny.logits(again), tiny.logits(base))
    base.load_adapter(str(tmp_path))  # transformers' own way
    assert tiny.distance(tiny.logits(base), tiny.logits(model)) < 1e-5


def test_two_adapters_and_experts_that_are_not_stacked(tmp_path):
    packed = quantized("qwen3_moe")
    mixtures.unstack(packed, "model.layers.0.mlp.experts")
    wanted = {}
    for name in ("one", "two"):
        floats = trained(with_float_experts(packed), target_modules=["gate_proj", "up_proj", "down_proj"])
        floats.save_pretrained(tmp_path / name)
        wanted[name] = tiny.logits(floats)
    model = peft.PeftModel.from_pretrained(packed, tmp_path / "one", "one")
    model.load_adapter(tmp_path / "two", "two")
    for name, want in wanted.items():
        model.set_adapter(name)
        assert tiny.distance(tiny.logits(model), want) < 1e-4


@pytest.mark.parametrize(
    ("kind", "format", "config"),
    [
        ("llama", "awq", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", "nvfp4", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("gpt2", "mxfp4", {"target_modules": "all-linear"}),
        ("qwen3_moe", "nvfp4", {"target_modules": "all-linear"}),
        ("gpt_oss", "mxfp4", {"target_modules": [], "target_parameters": BOTH}),
        ("gpt_oss", "awq", {"target_modules": "all-linear"}),
    ],
)
def test_merging(kind, format, config, tmp_path):
    base = quantized(kind, format)
    model = trained(copy.deepcopy(base), lora_alpha=16, **config)
    adapted = tiny.logits(model)
    with pytest.warns(UserWarning, match="rounds the adapted weights"):
        model.merge_adapter(safe_merge=True)
        once = tiny.logits(model)
        model.unmerge_adapter()
        ref.assert_same(tiny.logits(model), adapted)
        merged = model.merge_and_unload()
    assert tiny.distance(tiny.logits(merged), once) < 3e-3
    assert tiny.distance(once, adapted) < 0.45 * tiny.distance(tiny.logits(base), adapted)
    assert merged.state_dict().keys() == base.state_dict().keys()
    aiter_go.save_pretrained(merged, tmp_path)
    ref.assert_same(tiny.logits(aiter_go.from_pretrained(tmp_path)), tiny.logits(merged))


@pytest.mark.filterwarnings("ignore:merging rounds")
@pytest.mark.parametrize("options", [{}, {"format": "nvfp4", "activations": True, "calibrate": tiny.logits}])
def test_merging_nothing_or_nan_changes_nothing(options):
    base = quantized("qwen3_moe", **options)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    assert tiny.distance(tiny.logits(copy.deepcopy(model).merge_and_unload()), tiny.logits(base)) < 1e-5
    for name, parameter in model.named_parameters():
        if "experts.lora_B" in name:
            parameter.data[-1, -1] = torch.nan
    with pytest.raises(ValueError, match="holds nan"):
        model.merge_adapter()
    model.unmerge_adapter()
    ref.assert_same(tiny.logits(model.unload()), tiny.logits(base))


@pytest.mark.filterwarnings("error:merging rounds")
@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe", "gpt_oss"])
def test_merging_after_dequantizing_loses_nothing(kind):
    model = trained(quantized(kind), target_modules="all-linear")
    want = tiny.logits(model)
    model.dequantize()
    assert tiny.distance(tiny.logits(model), want) < 1e-5
    merged = model.merge_and_unload()
    assert tiny.distance(tiny.logits(merged), want) < 1e-5
    assert merged.state_dict().keys() == tiny.model(kind).state_dict().keys()


def test_experts_under_an_adapter_are_not_quantized(capsys):
    model = trained(tiny.model("qwen3_moe", torch.float32), target_modules=[], target_parameters=BOTH)
    want = tiny.logits(model)
    aiter_go.quantize_model(model, skip=["self_attn", "lora_*", "lm_head"])
    assert "experts under an adapter" in capsys.readouterr().err
    ref.assert_same(tiny.logits(model), want)


def test_adapters_that_cannot_work_say_so():
    model = trained(quantized("qwen3_moe", head=True), target_modules=[], target_parameters=BOTH)
    want = tiny.logits(model)
    with pytest.raises(ValueError, match="experts has one on its stacked weights"):
        model.add_adapter("by layer", peft.LoraConfig(target_modules=["down_proj"], lora_dropout=0.1))
    ref.assert_same(tiny.logits(model), want)
    with pytest.warns(UserWarning, match="lm_head, whose packed weights will not train"):
        model.add_adapter("head", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))


def test_preparing_for_training_turns_checkpointing_on():
    for base in (quantized("qwen3_moe").bfloat16(), aiter_go.from_pretrained(tiny.CHECKPOINTS / "gpt-oss")):
        model = peft.prepare_model_for_kbit_training(base)
        assert model.is_gradient_checkpointing and model.dtype == torch.bfloat16
        model = trained(model, target_modules=["q_proj"], target_parameters=BOTH).train()
        model(tiny.TOKENS, labels=tiny.TOKENS).loss.backward()
        assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("peft_first", [True, False])
def test_either_may_be_imported_first(peft_first, monkeypatch):
    seen = []
    monkeypatch.setattr(integration, "_extend", lambda _: seen.append(hasattr(sys.modules["peft"], "LoraConfig")))
    monkeypatch.setattr(sys, "meta_path", [each for each in sys.meta_path if not isinstance(each, Watcher)])
    if not peft_first:
        monkeypatch.delitem(sys.modules, "peft")
    integration.extend_when_imported()
    assert importlib.util.find_spec("peft").origin == peft.__file__ and seen == [True] * peft_first
    importlib.import_module("peft")
    assert seen == [True]
