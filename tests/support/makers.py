"""Has the makers' own packages write tiny checkpoints. Each function returns the weights as its maker decodes them.

`python tests/support/makers.py NAME...` writes tests/checkpoints/NAME: see the README there.
"""

import importlib.util
import itertools
import json
import sys
import types
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import aiter_go
import tiny


def linears(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and name != "lm_head"}


def stored(folder, layer):
    tensors = load_file(folder / "model.safetensors")
    return {key.removeprefix(f"{layer}."): tensor for key, tensor in tensors.items() if key.startswith(f"{layer}.")}


def compressed_tensors(preset, folder, blocks=1):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny.model(num_hidden_layers=blocks)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in linears(model).values():
        arguments, weight, global_scale = layer.quantization_scheme.weights, layer.weight.detach(), None
        if hasattr(layer, "weight_global_scale"):
            global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data = generate_gparam(torch.tensor(-8.0), torch.tensor(8.0))
        blocks = weight.unflatten(1, (-1, arguments.group_size))
        layer.weight_scale.data = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, global_scale)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.detach() for name, layer in linears(model).items()}


def modelopt(preset, folder, blocks=1):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = tiny.model(num_hidden_layers=blocks)
    names = list(linears(model))
    quantization.quantize(model, getattr(quantization, preset), tiny.logits)
    export_hf_checkpoint(model, export_dir=folder)
    return {name: modelopt_decode(stored(folder, name)) for name in names}


def modelopt_decode(tensors):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes = tensors["weight"]
    packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.bfloat16, codes)
    return packed.dequantize(
        scale=tensors["weight_scale"], double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
    )


def quark(preset, folder, blocks=1):
    quark = pytest.importorskip("quark.torch")

    config = quark.LLMTemplate.get("llama").get_config(scheme=preset)
    quantizer = quark.ModelQuantizer(config)
    model = quantizer.freeze(
        quantizer.quantize_model(tiny.model(num_hidden_layers=blocks), torch.utils.data.DataLoader(tiny.TOKENS))
    )
    weights = {name: layer.weight.detach().clone() for name, layer in linears(model).items()}
    quark.export_safetensors(model, folder)
    return weights


def import_autoawq():
    """Its layers only: the package's __init__ imports every model, which needs an older transformers."""
    if "awq" not in sys.modules:
        if (spec := importlib.util.find_spec("awq")) is None:
            pytest.skip("autoawq is not installed")
        sys.modules["awq"] = types.ModuleType("awq")
        sys.modules["awq"].__path__ = spec.submodule_search_locations
    return importlib.import_module("awq.modules.linear.gemm")


def autoawq(folder, blocks=1):
    awq, model, weights = import_autoawq(), tiny.model(dtype=torch.float16, num_hidden_layers=blocks), {}
    for name, layer in linears(model).items():
        low, high = layer.weight.detach().T.unflatten(0, (-1, 32)).aminmax(dim=1)
        scales = (high - low) / 13  # from_linear does not clamp, so there is a code to spare at each end
        packed = awq.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales, zeros=1 - (low / scales).round())
        model.set_submodule(name, packed)
        weights[name] = awq.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    model.save_pretrained(folder)
    with tiny.editing(folder / "config.json") as config:
        settings = {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm", "modules_to_not_convert": None}
        config["quantization_config"] = {"quant_method": "awq", **settings}
    return weights


def gpt_oss(folder, blocks=1):
    """Random experts in the published layout, as transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, weights = tiny.model("gpt_oss", num_hidden_layers=blocks), {}
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for block, projection in itertools.product(range(blocks), ("gate_up_proj", "down_proj")):
        key = f"model.layers.{block}.mlp.experts.{projection}"
        experts, k, n = tensors.pop(key).shape
        codes = tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(120, 124, (experts, n, k // 32), dtype=torch.uint8)
        for index, weight in enumerate(convert_moe_packed_tensors(codes, scales).cpu()):
            weights[f"model.layers.{block}.mlp.experts.{index}.{projection}"] = weight.T
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with tiny.editing(folder / "config.json") as config:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return weights


def ours(format, activations, layout, folder):
    calibrate = tiny.logits if format == "nvfp4" and activations else None
    model = aiter_go.quantize_model(tiny.model(), format, activations=activations, calibrate=calibrate)
    aiter_go.save_pretrained(model, folder, layout=layout)
    return tiny.decoded(aiter_go.from_pretrained(folder))


# Each with the format of its layers, and whether they are W4A4.
MAKERS = {
    "compressed-tensors-mxfp4": (partial(compressed_tensors, "MXFP4"), "mxfp4", True),
    "compressed-tensors-mxfp4a16": (partial(compressed_tensors, "MXFP4A16"), "mxfp4", False),
    "compressed-tensors-nvfp4": (partial(compressed_tensors, "NVFP4"), "nvfp4", True),
    "compressed-tensors-nvfp4a16": (partial(compressed_tensors, "NVFP4A16"), "nvfp4", False),
    "modelopt-nvfp4": (partial(modelopt, "NVFP4_DEFAULT_CFG"), "nvfp4", True),
    "modelopt-nvfp4a16": (partial(modelopt, "W4A16_NVFP4_CFG"), "nvfp4", False),
    "quark-mxfp4": (partial(quark, "mxfp4"), "mxfp4", True),
    "quark-mxfp4a16": (partial(quark, "mxfp4_weight_only"), "mxfp4", False),
    "autoawq": (autoawq, "awq", False),
    "gpt-oss": (gpt_oss, "mxfp4", False),
}
OURS = {
    name: (partial(ours, format, activations, layout), format, activations)
    for name, format, activations, layout in [
        ("saved-compressed-tensors-mxfp4", "mxfp4", False, "compressed-tensors"),
        ("saved-compressed-tensors-nvfp4", "nvfp4", False, "compressed-tensors"),
        ("saved-quark-mxfp4", "mxfp4", True, "quark"),
        ("saved-modelopt-nvfp4", "nvfp4", True, "modelopt"),
        ("saved-autoawq", "awq", False, "awq"),
    ]
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        write, format, activations = (MAKERS | OURS)[name]
        folder = tiny.CHECKPOINTS / name
        expected = {"format": format, "activations": activations, "weights": tiny.digest(write(folder))}
        (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
