"""Saves what users of the importable aiter_go may hold: `python write.py FOLDER`. See README.md."""

import json
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import aiter_go
import interface
import reference as ref
import tiny

SCHEMES = [("mxfp4", False), ("mxfp4", True), ("nvfp4", False), ("nvfp4", True), ("awq", False)]
STATE_DICTS = ("llama-awq", "llama-mixed", "llama-nvfp4-w4a4", "gpt-oss", "mixtral", "qwen3-moe")
PICKLED = ("llama-awq", "gpt2-nvfp4", "gpt-oss", "mixtral")
ADAPTED = {
    "llama-mixed": "all-linear",
    "gpt-oss": r".*experts\.\d+\.(gate_up_proj|down_proj)",
    "mixtral": r".*experts\.\d+\.w[123]",
    "qwen3-moe": r".*experts\.\d+\.(gate|up|down)_proj",
}


def layers():
    """Yields (name, layer, input). The wide layers are shuffled, and the ragged ones padded."""
    for format, activations in SCHEMES:
        for shape, k, n, bias in (("wide", 288, 32, False), ("ragged", 72, 20, True)):
            net, x = nn.Sequential(nn.Linear(k, n, bias, dtype=torch.bfloat16)), torch.randn(3, k).bfloat16()
            calibrated = (format, activations, shape) == ("nvfp4", True, "wide")
            aiter_go.quantize_model(
                net,
                format,
                activations=activations,
                group_size=32 if format == "awq" else None,
                calibrate=(lambda net, x=x: net(x)) if calibrated else None,
                verbose=False,
            )
            yield f"{format}{'-w4a4' * activations}-{shape}", net[0], x
    yield "conv1d", aiter_go.QuantizedLinear.from_linear(Conv1D(32, 64).half(), "awq"), torch.randn(3, 64).half()


def write_layers(folder):
    records = {}
    for name, layer, x in layers():
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias is not None}
        group_size = 128 if name == "conv1d" else 32
        scheme = {"format": layer.format, "activations": layer.activations, "group_size": group_size}
        records[name] = {
            "layer": layer,
            "arguments": sizes | scheme | {"dtype": x.dtype},
            "state_dict": layer.state_dict(),
            "weights": tiny.digest({"": layer.dequantize()}),
            "x": x,
            "y": layer(x).detach(),
        }
    torch.save(records, folder / "layers.pt")

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    record = records["nvfp4-ragged"]
    split = [kind(record["layer"]) for kind in (aiter_go.ColumnParallelLinear, aiter_go.RowParallelLinear)]
    torch.save(
        [{"layer": each, "x": record["x"], "y": each(record["x"]).detach()} for each in split], folder / "split.pt"
    )
    torch.distributed.destroy_process_group()


def with_packed_experts(kind):
    """A mixture whose experts are stored one by one, in Quark's MXFP4."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny.model(kind, torch.float32).save_pretrained(folder)
        with tiny.editing(folder / "model.safetensors") as tensors:
            for key in [key for key in tensors if ".experts." in key]:
                tensors[key], tensors[f"{key}_scale"] = map(ref.u8, ref.quantize_mxfp4(tensors[key]))
        with tiny.editing(folder / "config.json") as config:
            donor = json.loads((tiny.CHECKPOINTS / "quark-mxfp4/config.json").read_text())
            config["quantization_config"] = donor["quantization_config"]
        return aiter_go.from_pretrained(folder, activations=False)


def models():
    """Yields (name, model, options of save_pretrained), for what tests/checkpoints lacks."""

    def quantized(format, kind="llama", dtype=torch.float32, **options):
        return aiter_go.quantize_model(tiny.model(kind, dtype), format, verbose=False, **options)

    calibrated = {"activations": True, "calibrate": tiny.logits}
    yield "llama-awq", quantized("awq", dtype=torch.bfloat16), {"max_shard_size": 10000}
    yield "llama-mixed", aiter_go.quantize_model(quantized("nvfp4", skip="mlp"), head=True, verbose=False), {}
    yield "llama-nvfp4-w4a4", quantized("nvfp4", **calibrated), {}
    yield "llama-modelopt-w4a4", quantized("nvfp4", **calibrated), {"layout": "modelopt"}
    yield "llama-quark-w4a4", quantized("mxfp4", activations=True), {"layout": "quark"}
    yield "gpt2-nvfp4", quantized("nvfp4", "gpt2"), {}
    yield "mixtral-float-experts", quantized("mxfp4", "mixtral", torch.bfloat16), {}
    yield "gpt-oss", aiter_go.from_pretrained(tiny.CHECKPOINTS / "gpt-oss", dtype=torch.float32), {}
    yield "mixtral", with_packed_experts("mixtral"), {"layout": "quark"}
    yield "qwen3-moe", with_packed_experts("qwen3_moe"), {}


def write_models(folder):
    logits = {}
    for name, model, options in models():
        aiter_go.save_pretrained(model, folder / name, **options)
        model = aiter_go.from_pretrained(folder / name)
        model.name_or_path = model.config.name_or_path = name
        logits[name] = tiny.logits(model)
        if name in STATE_DICTS:
            torch.save(model.state_dict(), folder / name / "state_dict.pt")
        if name in PICKLED:
            torch.save(model, folder / name / "pickled.pt")
        if name in ADAPTED:
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=ADAPTED[name])).eval()
            for key, parameter in adapted.named_parameters():
                if "lora_B" in key:
                    nn.init.normal_(parameter, std=0.3)
            adapted.save_pretrained(folder / name / "adapter")
            (folder / name / "adapter/README.md").unlink()
            logits[f"{name}/adapter"] = tiny.logits(adapted)
    save_file(logits, folder / "logits.safetensors")


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    write_layers(folder)
    write_models(folder)
    versions = {library.__name__: library.__version__ for library in (torch, transformers, peft)}
    (folder / "versions.json").write_text(json.dumps(versions, indent=1) + "\n")
    (folder / "interface.json").write_text(json.dumps(interface.describe(), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
