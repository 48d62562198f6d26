"""What we save runs in transformers with the real compressed-tensors package, or saving says why not."""

import json
import re
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import tiny  # noqa: E402

BLOCK = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = BLOCK | {"vocab_size": 32, "num_key_value_heads": 2, "pad_token_id": 0, "initializer_range": 0.1}
TEXT |= {"bos_token_id": None, "eos_token_id": None}
VISION = BLOCK | {"image_size": 8, "patch_size": 4}
DENSE = "llama mistral qwen2 qwen3 phi3 gemma2 gemma3_text gpt_neox olmo2 granite starcoder2 bloom gpt2 falcon"
MODELS = dict.fromkeys(DENSE.split(), ("CausalLM", TEXT)) | {
    "mixtral": ("CausalLM", TEXT | {"num_local_experts": 4}),
    "qwen3_moe": ("CausalLM", TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "gpt_oss": ("CausalLM", TEXT | {"num_local_experts": 4, "head_dim": 32}),
    "llama4_text": ("CausalLM", TEXT | {"num_local_experts": 4, "head_dim": 32, "intermediate_size_mlp": 64}),
    "llava": ("ImageTextToText", {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION}),
    "gemma3": ("ImageTextToText", {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4}),
    "bert": ("MaskedLM", TEXT),
    "nomic_bert": ("MaskedLM", TEXT),
}


def save(kind, folder, format="nvfp4", layout=None, **options):
    """Returns the model, its quantization_config and the warnings."""
    task, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(sizes)))
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=torch.bfloat16).eval()
    aiter_go.quantize_model(model, format, verbose=False, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        aiter_go.save_pretrained(model, folder, layout=layout)
    notes = " ".join(str(each.message) for each in caught if "aiter_go loads" in str(each.message))
    return model, json.loads((folder / "config.json").read_text())["quantization_config"], notes


def runs_in_transformers(model, folder):
    pytest.importorskip("compressed_tensors")
    try:
        theirs = type(model).from_pretrained(folder)
    except (AttributeError, RuntimeError):
        return False
    return tiny.distance(tiny.logits(theirs), tiny.logits(model)) < 0.03  # they round each weight to bf16


@pytest.mark.parametrize("kind", [*DENSE.split(), "llava", "gemma3", "bert"])
def test_dense_models(kind, tmp_path):
    model, _, notes = save(kind, tmp_path)
    assert runs_in_transformers(model, tmp_path) == (not notes) == (kind not in ("gpt2", "falcon", "gemma3"))
    if kind == "gemma3":
        model, _, notes = save(kind, tmp_path, skip=re.search(r"unless (\S+) is skipped", notes)[1])
        assert runs_in_transformers(model, tmp_path) and not notes


@pytest.mark.parametrize(
    ("kind", "format", "skip", "note"),
    [
        ("mixtral", "mxfp4", (), None),
        ("qwen3_moe", "mxfp4", (), None),
        ("llama4_text", "nvfp4", (), None),
        ("gpt_oss", "nvfp4", "experts", None),
        ("mixtral", "nvfp4", (), "drops the global scales"),
        ("mixtral", "nvfp4", "experts", "in floats"),
        ("llama4_text", "nvfp4", "experts", "in floats"),
        ("qwen3_moe", "awq", (), "zero points"),
        ("gpt_oss", "mxfp4", (), "random weights"),
    ],
)
def test_mixtures(kind, format, skip, note, tmp_path):
    model, _, notes = save(kind, tmp_path, format, "compressed-tensors", skip=skip)
    assert runs_in_transformers(model, tmp_path) == (note is None)
    assert note in notes if note else not notes


def test_a_model_of_sentence_transformers(tmp_path):
    pytest.importorskip("compressed_tensors")
    model, _, _ = save("bert", tmp_path)
    with pytest.raises(AttributeError, match="weight"):
        type(model).from_pretrained(tmp_path).forward(tiny.TOKENS)  # which is how that library calls it
    (tmp_path / "modules.json").write_text("[]")
    with pytest.warns(UserWarning, match="sentence-transformers runs it only after"):
        aiter_go.save_pretrained(aiter_go.from_pretrained(tmp_path), tmp_path / "again")


@pytest.mark.parametrize(("layout", "is_read"), [("quark", True), ("compressed-tensors", False)])
def test_gpt_oss_for_vllm(layout, is_read, tmp_path):
    assert ("vLLM needs our plug-in" not in save("gpt_oss", tmp_path, "mxfp4", layout)[2]) == is_read


def test_experts_in_a_format_of_their_own(tmp_path):
    model, _, _ = save("mixtral", tmp_path, skip="experts")
    aiter_go.save_pretrained(aiter_go.quantize_model(model, "mxfp4", verbose=False), tmp_path)
    assert runs_in_transformers(model, tmp_path)


@pytest.mark.parametrize("kind", ["gpt_neox", "llava"])
def test_mixed_formats_under_other_names(kind, tmp_path):
    model, _, _ = save(kind, tmp_path, skip="mlp", head=True)
    aiter_go.save_pretrained(aiter_go.quantize_model(model, "mxfp4", verbose=False), tmp_path)
    assert runs_in_transformers(model, tmp_path)
    assert tiny.logits(aiter_go.from_pretrained(tmp_path)).equal(tiny.logits(model))


def test_a_packed_head_is_named_for_vllm(tmp_path):
    def targets(**options):
        return save("llama", tmp_path, **options)[1]["config_groups"]["group_0"]["targets"]

    kind, head = targets(head=True)
    assert targets() == [kind] == ["Linear"]
    assert all(re.match(head.removeprefix("re:"), name) for name in ("lm_head", "language_model.lm_head"))
    assert save("llama", tmp_path, "awq", head=True)[1]["lm_head"] is True
    assert "vLLM reads no packed output layer" in save("llama", tmp_path, "mxfp4", "quark", head=True)[2]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("gpt_oss", ["mlp.experts", "mlp.experts.0.gate_proj", "mlp.experts.0.up_proj", "mlp.experts.0.down_proj"]),
        ("mixtral", ["block_sparse_moe.experts", "block_sparse_moe.experts.0.w1", "block_sparse_moe.gate"]),
    ],
)
def test_float_experts_are_listed(kind, names, tmp_path):
    for format, key in (("nvfp4", "ignore"), ("awq", "modules_to_not_convert")):
        assert set(save(kind, tmp_path, format, skip="experts")[1][key]) >= {f"model.layers.0.{n}" for n in names}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "awq"])
def test_searched_and_folded_scales(format, tmp_path):
    model, _, notes = save("llama", tmp_path, format, "compressed-tensors", method="gptq", data=tiny.TOKENS)
    assert runs_in_transformers(model, tmp_path) and not notes


@pytest.mark.parametrize("format", ["nvfp4", "awq"])
def test_layers_that_transformers_would_join_stay_apart(format, tmp_path):
    model, _, _ = save("nomic_bert", tmp_path, format)
    again = aiter_go.from_pretrained(tmp_path)
    assert tiny.packed_layers(again).keys() == tiny.packed_layers(model).keys()
    assert tiny.logits(again).equal(tiny.logits(model))
    assert format == "awq" or runs_in_transformers(model, tmp_path)


def test_layers_that_transformers_permutes_in_place_are_decoded(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    steps = {"llama": [WeightConverter("o_proj.weight", "o_proj.weight", [Transpose(0, 1)])], "legacy": []}
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", steps.get)
    model = aiter_go.quantize_model(tiny.model("llama", torch.float32), verbose=False)
    with pytest.warns(UserWarning, match="o_proj decoded, as floats: transformers rearranges"):
        aiter_go.save_pretrained(model, tmp_path)
    assert tiny.distance(tiny.logits(aiter_go.from_pretrained(tmp_path)), tiny.logits(model)) < 1e-5
