"""One engine for each kind of checkpoint. On a GPU they run with vLLM's defaults: compiled, in CUDA graphs."""

import shutil
from functools import partial

import engines
import pytest
import torch
from engines import DENSE, EXPERTS, LINEAR, MIXTURE, check, engine, methods, reference, sample, save, serves

import aiter_go
import published
import tiny


@pytest.mark.parametrize("name", ["autoawq", "compressed-tensors-nvfp4", "modelopt-nvfp4", "quark-mxfp4", "gpt-oss"])
def test_the_makers_own_checkpoints(name):
    serves(tiny.CHECKPOINTS / name, {"routed_experts": EXPERTS} if name == "gpt-oss" else DENSE)


def test_joined_layers_keep_their_global_scales(tmp_path):
    """Also with torch.compile, biases, and an output layer that vLLM pads."""
    save(tmp_path, "nvfp4", layout="modelopt", options={"head": True})
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        for name, factor in {"self_attn.k_proj": 0.3, "self_attn.v_proj": 1.7, "mlp.up_proj": 0.6}.items():
            tensors[f"model.layers.0.{name}.weight_scale_2"] *= factor
    serves(tmp_path, DENSE | {"lm_head": LINEAR}, enforce_eager=False)


def test_joined_layers_of_different_formats(tmp_path):
    model = aiter_go.quantize_model(engines.model("qwen3"), "mxfp4", skip=["k_proj", "up_proj"], verbose=False)
    aiter_go.save_pretrained(aiter_go.quantize_model(model, "nvfp4", verbose=False), tmp_path)
    serves(tmp_path, DENSE)


def test_a_packed_layer_that_is_joined_to_a_float_one_is_decoded(tmp_path):
    save(tmp_path, "awq", options={"skip": "k_proj"})
    serves(tmp_path, {name: method for name, method in DENSE.items() if name != "qkv_proj"})


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "nvfp4"), ("mixtral", "awq"), ("gpt_oss", "mxfp4")])
def test_mixtures(kind, format, tmp_path):
    serves(save(tmp_path, format, kind), MIXTURE)


@pytest.mark.parametrize(
    ("kind", "options", "layers"),
    [
        ("llama", {"format": "awq", "group_size": 64, "head": True}, DENSE | {"lm_head": LINEAR}),
        ("qwen3_moe", {}, MIXTURE),
        ("gpt_oss", {"format": "mxfp4", "skip": ["self_attn"]}, {"routed_experts": EXPERTS}),
    ],
)
def test_floats_are_quantized_as_they_load(kind, options, layers, tmp_path):
    engines.model(kind).save_pretrained(tmp_path)
    expected = aiter_go.from_pretrained(tmp_path, **{"format": "nvfp4"} | options, dtype=engines.OPTIONS["dtype"])
    serves(tmp_path, layers, expected.to(torch.float32), additional_config={"aiter_go": options})


def test_gptq_in_act_order(tmp_path):
    """q, k and v have one order, as in real checkpoints. Gate and up have one each, and so cannot be joined."""
    orders = {"self_attn": 1, "gate_proj": 2, "up_proj": 3, "down_proj": 4}
    packers = {pattern: partial(published.gptq, act_order=seed) for pattern, seed in orders.items()}
    floats = published.publish(engines.model(), tmp_path / "gptq", published.gptq_config(act_order=1), packers)
    serves(tmp_path / "gptq", DENSE, floats.float())


def test_scales_of_the_kv_cache_reach_vllm(tmp_path):
    """As in ModelOpt's older checkpoints, whose config.json does not say that they are quantized."""
    shutil.copytree(tiny.CHECKPOINTS / "modelopt-nvfp4", tmp_path, dirs_exist_ok=True)
    with tiny.editing(tmp_path / "config.json") as config:
        del config["quantization_config"]
    with tiny.editing(tmp_path / "hf_quant_config.json") as config:
        config["quantization"]["kv_cache_quant_algo"] = "FP8"
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.5)
        tensors["model.layers.0.self_attn.v_proj.v_scale"] = torch.tensor(0.25)
    with engine(tmp_path, kv_cache_dtype="fp8", enforce_eager=True) as llm:
        assert methods(llm)[0].items() >= DENSE.items()
        (attention,) = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert (attention._k_scale.item(), attention._v_scale.item()) == (0.5, 0.25)


def test_an_output_layer_that_was_tied(tmp_path):
    save(tmp_path, "mxfp4", options={"head": True}, tie_word_embeddings=True)
    serves(tmp_path, DENSE | {"lm_head": LINEAR})


def test_a_tied_output_layer_is_not_left_in_floats_in_silence(tmp_path):
    engines.model(tie_word_embeddings=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantize --head"):
        serves(tmp_path, DENSE, additional_config={"aiter_go": {"head": True}})


@pytest.mark.cuda  # vLLM's wheel has its FP8 kernels for no CPU
def test_layers_in_fp8_are_left_to_vllm(tmp_path):
    def fp8(weight):
        tensors, decoded = published.fp8(weight)
        return tensors | {"input_scale": torch.tensor(0.02)}, decoded

    model = engines.model()
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    layers = {
        name: {"quant_algo": "NVFP4", "group_size": 16} if "mlp" in name else {"quant_algo": "FP8"} for name in names
    }
    settings = published.MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    floats = published.publish(model, tmp_path / "mixed", settings, {"self_attn": fp8, "mlp": published.modelopt})
    with engine(tmp_path / "mixed") as llm:
        (found,) = methods(llm)
        assert found["down_proj"] == LINEAR and found["qkv_proj"].startswith("ModelOpt")
        check(sample(llm), floats.float(), tolerance=0.15)


@pytest.mark.cuda  # nor its 4-bit kernels
@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *((kind, format) for kind in ("llama", "qwen3_moe") for format in ("nvfp4", "mxfp4", "awq")),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_stock_vllm_runs_what_we_save(kind, format, tmp_path):
    sizes = {"moe_intermediate_size": 256} if kind == "qwen3_moe" else {}  # more than one group: see docs/serving.md
    save(tmp_path, format, kind, options={"skip": "self_attn"} if kind == "gpt_oss" else {}, **sizes)
    with engine(tmp_path, quantization=None, enforce_eager=True) as llm:
        (found,) = methods(llm)
        assert found and not {LINEAR, EXPERTS} & set(found.values())
        check(sample(llm), reference(tmp_path))
