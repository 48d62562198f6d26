"""What stays in floats, what a config may ask for, and scales that are no numbers."""

import copy
import shutil

import pytest
import torch

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402

SMALL = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"vocab_size": 32, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}


def build(task, kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes or SMALL)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def in_floats(model):
    return {name for name, module in model.named_modules() if type(module) is torch.nn.Linear}


@pytest.mark.parametrize(
    ("task", "kind", "sizes", "heads"),
    [
        ("SequenceClassification", "llama", SMALL, {"score"}),
        ("SequenceClassification", "roberta", SMALL, {"classifier.dense", "classifier.out_proj"}),
        ("QuestionAnswering", "t5", T5, {"qa_outputs"}),
    ],
)
def test_task_heads(task, kind, sizes, heads):
    wrapped = torch.nn.Sequential(model := build(task, kind, **sizes))
    aiter_go.quantize_model(wrapped)
    assert in_floats(model) == heads
    assert in_floats(aiter_go.quantize_model(model, head=True)) == set()


def test_routers_and_gates():
    sizes = {"num_experts": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = aiter_go.quantize_model(build("CausalLM", "qwen2_moe", **SMALL | sizes), head=True)
    assert in_floats(model) == {"model.layers.0.mlp.shared_expert_gate"}

    def block(*names):
        return torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in names})

    net = torch.nn.Sequential(block("gate", "experts"), block("gate", "up"), block("router"))
    assert in_floats(aiter_go.quantize_model(net)) == {"0.gate", "2.router"}


@pytest.mark.parametrize("format", ["nvfp4", "awq"])
def test_t5_does_not_overflow_in_fp16(format, tmp_path):
    model, wo = build("Seq2SeqLM", "t5", **T5), "encoder.block.0.layer.1.DenseReluDense.wo"
    model.get_submodule(wo).weight.data[:4] = 30000
    model.save_pretrained(tmp_path / "floats")
    aiter_go.save_pretrained(aiter_go.quantize_model(model, format), tmp_path / "packed")
    for folder, asked in (("floats", format), ("packed", None)):
        loaded = aiter_go.from_pretrained(tmp_path / folder, asked, dtype=torch.float16)
        assert (wo in in_floats(loaded)) == (folder == "floats")
        layer, x = loaded.get_submodule(wo), torch.ones(1, 64)
        assert layer.weight.dtype == torch.float32
        torch.testing.assert_close(layer(x)[0, :4], torch.full((4,), 64 * 30000.0), rtol=0.02, atol=0)
        assert loaded(tiny.TOKENS, decoder_input_ids=tiny.TOKENS).logits.isfinite().all()


def test_rwkv_runs():
    model = build("CausalLM", "rwkv", **SMALL | {"num_hidden_layers": 2, "rescale_every": 1})
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    plain = copy.deepcopy(model)
    for name, weight in tiny.decoded(aiter_go.quantize_model(model, "nvfp4")).items():
        plain.get_submodule(name).weight.data = weight
    assert len(tiny.packed_layers(model)) == 10 and tiny.distance(tiny.logits(model), tiny.logits(plain)) < 1e-4


@pytest.mark.parametrize("names", [("query", "key", "value"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")])
def test_joined_layers_share_a_global_scale(names):
    net = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in (*names, "other")})
    net[names[0]].weight.data *= 3
    scales = [layer.global_scale.item() for layer in aiter_go.quantize_model(net, "nvfp4").values()]
    assert len(set(scales[:-1])) == 1 and scales[0] > 2 * scales[-1]


def test_config_keywords_and_subfolder(tmp_path):
    build("SequenceClassification", "bert").save_pretrained(tmp_path / "in[n]er")

    def load(**keywords):
        return aiter_go.from_pretrained(tmp_path, "mxfp4", subfolder="in[n]er", **keywords)

    model = load(use_cache=False, attn_implementation="eager")
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    model.config.classifier_dropout = 0.25
    assert load(config=model.config).dropout.p == 0.25 and load(config=tmp_path / "in[n]er").dropout.p == 0.1
    with pytest.raises(ValueError, match=r"classifier.bias has shape \[2\], expected \[5\]"):
        load(num_labels=5)
    resized = load(num_labels=5, ignore_mismatched_sizes=True)
    assert resized(tiny.TOKENS).logits.shape == (1, 5) and resized.classifier.weight.requires_grad
    ref.assert_same(resized.bert(tiny.TOKENS)[1], load().bert(tiny.TOKENS)[1])
    asked = {"num_labels": 5, "ignore_mismatched_sizes": True, "quantization_config": aiter_go.QuantizationConfig()}
    assert type(model).from_pretrained(tmp_path / "in[n]er", **asked)(tiny.TOKENS).logits.shape == (1, 5)
    with pytest.raises(TypeError, match="no_such_keyword"):
        load(no_such_keyword=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 2**40}, r"tensor model.embed_tokens.weight has shape \[32, 64\], expected \[1099511627776, 64"),
        ({"vision_config": {"depth": 10**9}}, "depth is 1000000000"),
        ({"num_labels": 10**9}, "num_labels is 1000000000"),
        ({"num_local_experts": 10**9}, "num_local_experts is 1000000000"),
        ({"num_local_experts": 60000}, "in layers of 60000 experts"),
    ],
)
def test_sizes_are_checked_before_they_are_allocated(changes, message, tmp_path):
    tiny.model("mixtral").save_pretrained(tmp_path)
    with tiny.editing(tmp_path / "config.json") as config:
        config.update(changes)
    with pytest.raises(ValueError, match=message):
        aiter_go.from_pretrained(tmp_path, "mxfp4")


@pytest.mark.parametrize(
    ("name", "suffix", "byte"),
    [("quark-mxfp4", "weight_scale", 0xFF), ("modelopt-nvfp4", "weight_scale", 0xFF), ("autoawq", "scales", 0x7C)],
)
def test_scales_must_be_finite(name, suffix, byte, tmp_path):
    folder = shutil.copytree(tiny.CHECKPOINTS / name, tmp_path / name)
    with tiny.editing(folder / "model.safetensors") as tensors:
        tensors[f"model.layers.0.mlp.up_proj.{suffix}"].view(torch.uint8)[0, :2] = torch.tensor([0, byte])
    with pytest.raises(ValueError, match=rf"up_proj\.{suffix} holds NaN or infinity"):
        aiter_go.from_pretrained(folder)


@pytest.mark.parametrize(
    ("pattern", "message"), [(r"re:(.|.\b|.\B)*(\1|.)*\1!\d", "takes over"), ("re:((a{999}){999}){999}", "counts to")]
)
def test_a_pattern_cannot_stall_loading(pattern, message, monkeypatch):
    from aiter_go._checkpoints.makers import base

    monkeypatch.setattr(base, "MAX_MATCH_SECONDS", 0.01)
    with pytest.raises(ValueError, match=message):
        base.matches("model.language_model.layers.10.self_attn.q_proj!", *base.listed({"ignore": [pattern]}, "ignore"))


@pytest.mark.parametrize(
    ("task", "kind", "sizes", "stays_tied"),
    [("CausalLM", "llama", SMALL | {"tie_word_embeddings": True}, False), ("Seq2SeqLM", "t5", T5, True)],
)
def test_a_tied_head_is_packed_and_its_embedding_kept(task, kind, sizes, stays_tied, tmp_path):
    model = build(task, kind, **sizes).bfloat16()
    model.save_pretrained(tmp_path / "floats")
    table = model.get_input_embeddings().weight.clone()
    aiter_go.quantize_model(model, "nvfp4", head=True).tie_weights()
    assert isinstance(model.lm_head, aiter_go.QuantizedLinear) and model.config.tie_word_embeddings == stays_tied
    ref.assert_same(model.get_input_embeddings().weight, table)

    aiter_go.save_pretrained(model, tmp_path / "packed")
    inputs = {"input_ids": torch.tensor([[3, 1, 4]])} | ({"labels": torch.tensor([[1, 5]])} if kind == "t5" else {})
    model.config.decoder_start_token_id = 0
    for same in (
        aiter_go.from_pretrained(tmp_path / "packed"),
        aiter_go.from_pretrained(tmp_path / "floats", "nvfp4", head=True),
    ):
        same.config.decoder_start_token_id = 0
        ref.assert_same(same(**inputs).logits, model(**inputs).logits)


def test_a_head_that_also_shares_its_bias_stays_in_floats():
    model = aiter_go.quantize_model(build("MaskedLM", "bert"), head=True)
    assert in_floats(model) == {"cls.predictions.decoder"}


def test_calibrating_a_tied_head_leaves_the_embedding():
    model = build("CausalLM", "llama", **SMALL | {"tie_word_embeddings": True})
    table = model.get_input_embeddings().weight.clone()
    aiter_go.quantize_model(model, "awq", head=True, method="search", data=[torch.randint(32, (2, 16))])
    assert isinstance(model.lm_head, aiter_go.QuantizedLinear)
    ref.assert_same(model.get_input_embeddings().weight, table)
