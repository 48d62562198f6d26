"""Checkpoints of published models' shapes, with random weights: zeros would draw less power, and so run faster."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

import aiter_go
from aiter_go._checkpoints.files import CONFIG, INDEX, WEIGHTS

FLOAT = "bf16"
# Random blocks make all tokens alike, which would then choose the same experts. Large embeddings outweigh them.
EMBEDDING_DEVIATION = 100


class Shape(NamedTuple):
    model_type: str
    sizes: dict[str, Any]
    format: str  # the default
    skip: tuple[str, ...] = ()  # what its published checkpoint leaves in floats

    def config(self, **changes: Any) -> Any:
        from transformers import AutoConfig

        common = {"max_position_embeddings": 131072, "tie_word_embeddings": False}
        return AutoConfig.for_model(self.model_type, **self.sizes | common | changes)


def _sizes(blocks: int, hidden: int, heads: int, kv_heads: int, head: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": blocks,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "vocab_size": vocabulary,
    }


SHAPES = {
    "llama-3-8b": Shape("llama", _sizes(32, 4096, 32, 8, 128, 128256) | {"intermediate_size": 14336}, "nvfp4"),
    "gpt-oss-20b": Shape(
        "gpt_oss",
        _sizes(24, 2880, 64, 8, 64, 201088) | {"intermediate_size": 2880, "num_local_experts": 32},
        "mxfp4",
        skip=("self_attn",),
    ),
    "qwen3-30b-a3b": Shape(
        "qwen3_moe",
        _sizes(48, 2048, 32, 4, 128, 151936) | {"moe_intermediate_size": 768, "num_experts": 128},
        "nvfp4",
    ),
    "toy": Shape("llama", _sizes(2, 128, 2, 1, 64, 256) | {"intermediate_size": 256}, "nvfp4"),
}
_FIRST_BLOCK = ".layers.0."


def write(shape: Shape, format: str, folder: Path) -> None:
    """Quantizes one block, and stores it under the name of each. Floats get only a config: see `randomize`."""
    from safetensors.torch import load_file, save_file

    if format == FLOAT:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

        shape.config(architectures=[CLASSES[shape.model_type]], dtype="bfloat16").save_pretrained(folder)
        return
    blocks = range(shape.sizes["num_hidden_layers"])
    with tempfile.TemporaryDirectory(dir=folder) as short:
        _save_one_block(shape, format, short)
        config = json.loads(Path(short, CONFIG).read_bytes())
        tensors = load_file(Path(short, WEIGHTS))
        first = {name: tensors.pop(name) for name in list(tensors) if _FIRST_BLOCK in name}
        shards = [tensors, *({_in_block(name, block): x for name, x in first.items()} for block in blocks)]
        files = [f"model-{index}.safetensors" for index in range(len(shards))]
        for file, shard in zip(files, shards, strict=True):
            save_file(shard, folder / file, {"format": "pt"})
    index = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))

    whole = shape.config().to_dict()
    config |= {key: whole[key] for key in ("num_hidden_layers", "layer_types") if key in config}
    settings = config.get("quantization_config", {})
    for key in [key for key, value in settings.items() if isinstance(value, list)]:
        settings[key] = sorted({_in_block(name, block) for name in settings[key] for block in blocks})
    (folder / CONFIG).write_text(json.dumps(config))


def randomize(model: torch.nn.Module) -> None:
    """Gives an engine's float model weights like the checkpoints', which spares writing and reading up to 61 GB."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.ones_(parameter)
        else:
            torch.nn.init.normal_(parameter, std=EMBEDDING_DEVIATION if "embed" in name else 0.02)


def _in_block(name: str, block: int) -> str:
    return name.replace(_FIRST_BLOCK, f".layers.{block}.")


def _save_one_block(shape: Shape, format: str, folder: str) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(shape.config(num_hidden_layers=1), dtype=torch.bfloat16)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=EMBEDDING_DEVIATION)
    aiter_go.save_pretrained(aiter_go.quantize_model(model, format, skip=shape.skip, verbose=False), folder)
