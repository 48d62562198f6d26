"""Has the makers' own packages write tiny checkpoints. Each function returns the weights as its maker decodes them.

`python tests/support/makers.py NAME...` writes tests/checkpoints/NAME: see the README there.
"""

import contextlib
import copy
import importlib.util
import itertools
import json
import sys
import tempfile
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


def _compressed_tensors_scheme(preset, target, changes):
    from compressed_tensors import quantization

    scheme = quantization.preset_name_to_scheme(preset, [target])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def _observe(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight, global_scale = layer.quantization_scheme.weights, layer.weight.detach(), None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.data = generate_gparam(torch.tensor(-8.0), torch.tensor(8.0))
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.02)
    if hasattr(layer, "weight_g_idx"):
        order = torch.randperm(weight.shape[1])
        layer.weight_g_idx.data, weight = (order.argsort() // arguments.group_size).int(), weight[:, order]
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape)
    if not arguments.symmetric:
        layer.weight_zero_point.data = zeros


def compressed_tensors(preset, folder, attention=None, sizes=None, **changes):
    """`attention` is another preset for those layers, and `changes` apply to the weights of `preset`."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    if "actorder" in changes and not package.__version__.startswith("0.12."):
        pytest.skip("needs compressed-tensors 0.12: act-order has been removed since")
    model = tiny.model(**sizes or {})
    groups = {"group_0": _compressed_tensors_scheme(preset, "re:.*mlp.*_proj" if attention else "Linear", changes)}
    if attention:
        groups["group_1"] = _compressed_tensors_scheme(attention, "re:.*attn.*_proj", {})
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for layer in linears(model).values():
        _observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=_old_format(changes))
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.detach() for name, layer in linears(model).items()}


def _old_format(changes):
    """The versions that have act-order do not infer it."""
    return "pack-quantized" if "actorder" in changes else None


def import_modelopt():
    with pytest.MonkeyPatch.context() as patch:
        if not hasattr(torch.jit, "script"):  # gone in torch 2.16
            patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        quantization = pytest.importorskip("modelopt.torch.quantization")
        return quantization, importlib.import_module("modelopt.torch.export")


def modelopt(preset, folder, attention=None, sizes=None, smooth=False):
    """With `smooth`, each down_proj has a pre_quant_scale. AWQ's search for one needs a GPU, so it is random."""
    (quantization, export), model = import_modelopt(), tiny.model(**sizes or {})
    names, config = list(linears(model)), copy.deepcopy(getattr(quantization, preset))
    for rule in getattr(quantization, attention)["quant_cfg"][1:3] if attention else ():
        config["quant_cfg"].append({"enable": True} | rule | {"quantizer_name": f"*attn{rule['quantizer_name']}"})
    quantization.quantize(model, config, tiny.logits)
    factors = dict.fromkeys(names, 1)
    for name in [name for name in names if smooth and name.endswith("down_proj")]:
        layer = model.get_submodule(name)
        layer.input_quantizer.pre_quant_scale = 2 ** torch.randint(3, (layer.in_features,)).to(model.dtype)
        layer.input_quantizer.disable()  # what it then does to an input is the step before the product
        factors[name] = layer.input_quantizer(torch.ones(layer.in_features, dtype=model.dtype))
        layer.input_quantizer.enable()
    export.export_hf_checkpoint(model, export_dir=folder)
    return {name: modelopt_decode(stored(folder, name)) * factors[name] for name in names}


def modelopt_experts(model, folder):
    quantization, export = import_modelopt()
    quantization.quantize(model, quantization.NVFP4_EXPERTS_ONLY_CFG, tiny.logits)
    export.export_hf_checkpoint(model, export_dir=folder)


def modelopt_decode(tensors):
    from modelopt.torch.quantization import qtensor

    codes, scales = tensors["weight"], tensors["weight_scale"]
    if codes.dtype == torch.float8_e4m3fn:
        if scales.dtype == torch.uint8:
            return qtensor.MXFP8QTensor(codes.shape, torch.bfloat16, codes).dequantize(scale=scales)
        blocks = {-1: 128, -2: 128} if scales.dim() > 1 else None
        scales = scales.reshape(len(scales), -1) if scales.dim() else scales
        return qtensor.FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales, block_sizes=blocks)
    shape = (len(codes), 2 * codes.shape[1])
    options = {"scale": scales, "block_sizes": {-1: shape[1] // scales.shape[1]}}
    if scales.dtype == torch.uint8:
        return qtensor.MXFP4QTensor(shape, torch.bfloat16, codes).dequantize(**options | {"scale": scales.view(-1, 1)})
    packed = qtensor.NVFP4QTensor(shape, torch.bfloat16, codes)
    return packed.dequantize(double_scale=tensors["weight_scale_2"], **options)


def quark(preset, folder, attention=None, sizes=None):
    quark = pytest.importorskip("quark.torch")

    config = quark.LLMTemplate.get("llama").get_config(preset, layer_config=attention and {"*self_attn*": attention})
    quantizer = quark.ModelQuantizer(config)
    model = quantizer.freeze(
        quantizer.quantize_model(tiny.model(**sizes or {}), torch.utils.data.DataLoader(tiny.TOKENS))
    )
    weights = {name: layer.weight.detach().clone() for name, layer in linears(model).items()}
    quark.export_safetensors(model, folder)
    return weights


def quark_experts(model, folder):
    quark = pytest.importorskip("quark.torch")
    from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

    preprocess_for_quantization(model)
    kept = ["lm_head", "*attn*", "*router*", "*.gate", "*.gate.*"]
    quantizer = quark.ModelQuantizer(
        quark.LLMTemplate.get(model.config.model_type).get_config("mxfp4_fp8", exclude_layers=kept)
    )
    quark.export_safetensors(
        quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(tiny.TOKENS))), folder
    )


@contextlib.contextmanager
def running_gptqmodel():
    """It writes logs where it runs, and needs two workers."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        patch.chdir(scratch)
        patch.setenv("GPTQMODEL_CPU_WORKERS", "2")
        with torch.compiler.set_stance("force_eager"):
            yield pytest.importorskip("gptqmodel")


def save_tokenizer(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token, tokenizer.eos_token = "w0", "w1"
    tokenizer.save_pretrained(folder)


def gptqmodel(folder, kind="llama", sizes=None, **settings):
    """Its whole calibration, on random tokens."""
    with running_gptqmodel() as package:
        tiny.model(kind, torch.float16, **sizes or {}).save_pretrained("floats")
        save_tokenizer("floats")
        settings = {"group_size": 32, "desc_act": False, "device": "cpu", "offload_to_disk": False} | settings
        model = package.GPTQModel.load("floats", package.QuantizeConfig(bits=4, **settings), dtype=torch.float16)
        samples = [{"input_ids": row.tolist(), "attention_mask": [1] * 32} for row in torch.randint(32, (16, 32))]
        model.quantize(samples, backend=package.BACKEND.GPTQ_TORCH)
        model.save(str(folder))
    return gptqmodel_load(folder)[1]


def gptqmodel_load(folder):
    """The model, and its decoded weights."""
    with running_gptqmodel() as package:
        backend = package.BACKEND.GPTQ_TORCH
        model = package.GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16).model
        layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "qweight")}
        return model, {name: layer.dequantize_weight().T for name, layer in layers.items()}


def import_autoawq():
    """Its layers only: the package's __init__ imports every model, which needs an older transformers."""
    if "awq" not in sys.modules:
        if (spec := importlib.util.find_spec("awq")) is None:
            pytest.skip("autoawq is not installed")
        sys.modules["awq"] = types.ModuleType("awq")
        sys.modules["awq"].__path__ = spec.submodule_search_locations
    return importlib.import_module("awq.modules.linear.gemm")


def autoawq(folder, sizes=None):
    awq, model, weights = import_autoawq(), tiny.model(dtype=torch.float16, **sizes or {}), {}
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


def gpt_oss(folder, sizes=None):
    """Random experts in the published layout, as transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, weights = tiny.model("gpt_oss", **sizes or {}), {}
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for block, projection in itertools.product(range(model.config.num_hidden_layers), ("gate_up_proj", "down_proj")):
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


_BY_CHANNEL = {"strategy": "channel", "group_size": None}
_ACT_ORDER = {"group_size": 32, "actorder": "group"}
_DYNAMIC = {"-:.*o_proj": {}, "+:.*mlp.*": {"group_size": 64}}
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
    "compressed-tensors-int4": (partial(compressed_tensors, "W4A16", group_size=32), "awq", False),
    "compressed-tensors-int4-asymmetric": (partial(compressed_tensors, "W4A16_ASYM", group_size=32), "awq", False),
    "compressed-tensors-int4-channel": (partial(compressed_tensors, "W4A16", **_BY_CHANNEL), "awq", False),
    "compressed-tensors-int4-act-order": (partial(compressed_tensors, "W4A16", **_ACT_ORDER), "awq", False),
    "compressed-tensors-int4-fp8": (partial(compressed_tensors, "W4AFP8", group_size=32), "awq", False),
    "compressed-tensors-int4-int8": (partial(compressed_tensors, "W4A8", group_size=32), "awq", False),
    "compressed-tensors-mxfp4-fp8": (partial(compressed_tensors, "MXFP4XFP8"), "mxfp4", False),
    "modelopt-nvfp4-smoothed": (partial(modelopt, "NVFP4_DEFAULT_CFG", smooth=True), "nvfp4", True),
    "modelopt-nvfp4-fp8": (partial(modelopt, "W4A8_NVFP4_FP8_CFG"), "nvfp4", False),
    "modelopt-mxfp4": (partial(modelopt, "MXFP4_DEFAULT_CFG"), "mxfp4", True),
    "modelopt-mxfp4-fp8": (partial(modelopt, "W4A8_MXFP4_FP8_CFG"), "mxfp4", False),
    "quark-mxfp4-fp8": (partial(quark, "mxfp4_fp8"), "mxfp4", False),
    "gptqmodel": (gptqmodel, "awq", False),
    "gptqmodel-asymmetric-act-order": (partial(gptqmodel, sym=False, desc_act=True), "awq", False),
    "gptqmodel-v2-asymmetric": (partial(gptqmodel, sym=False, format="gptq_v2"), "awq", False),
    "gptqmodel-channel": (partial(gptqmodel, group_size=-1, act_group_aware=False), "awq", False),
    "gptqmodel-conv1d": (partial(gptqmodel, kind="gpt2"), "awq", False),
    "gptqmodel-head": (partial(gptqmodel, lm_head=True, dynamic={"lm_head": {"bits": 4}}), "awq", False),
    "gptqmodel-dynamic": (partial(gptqmodel, dynamic=_DYNAMIC), "awq", False),
    "gptqmodel-experts": (partial(gptqmodel, kind="mixtral", desc_act=True, group_size=16), "awq", False),
}
# Their attention is in FP8.
MIXED = {
    f"{write.__name__}-{attention}".lower(): partial(write, preset, attention=attention)
    for write, preset, choices in [
        (compressed_tensors, "NVFP4", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"]),
        (modelopt, "NVFP4_DEFAULT_CFG", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"]),
        (modelopt, "NVFP4_DEFAULT_CFG", ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "MXFP8_DEFAULT_CFG"]),
        (quark, "mxfp4", ["fp8", "ptpc_fp8"]),
    ]
    for attention in choices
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
