"""Foresees where a checkpoint that aiter_go loads will fail in other programs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from aiter_go._checkpoints.makers import Settings
from aiter_go._nn.linear import QuantizedLinear


def obstacles(model: Any, settings: Settings) -> Iterator[str]:
    """Why a checkpoint of `model` with that `quantization_config` will not work elsewhere."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}
    if settings["quant_method"] != "gptq" and any(layer._was_conv1d for layer in layers.values()):
        yield "transformers knows no packed Conv1D layers, and gives them random weights"
    elif settings["quant_method"] == "compressed-tensors" and (name := _read_by_init(model, list(layers))):
        towers = [tower for tower, module in model.named_modules() if _is_tower(model, module)]
        advice = next((f", unless {tower} is skipped" for tower in towers if name.startswith(f"{tower}.")), "")
        yield f"transformers will look for the float weight of {name} and fail{advice}"
    if settings["quant_method"] == "quark" and isinstance(model.get_output_embeddings(), QuantizedLinear):
        yield "vLLM reads no packed output layer in Quark's layout"


def _is_tower(model: Any, module: Any) -> bool:
    """Whether it is a model of its own beside the one for text, such as an image encoder."""
    own = (type(model.config), type(model.config.get_text_config()))
    return isinstance(module, PreTrainedModel) and not isinstance(module.config, own)


def _read_by_init(model: Any, names: list[str]) -> str | None:
    """compressed-tensors deletes each packed layer's `weight` before transformers initialises the model."""
    modules: dict[str, Any] = {}
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            twin = type(model)(copy.deepcopy(model.config))
            modules = dict(twin.named_modules())
            for name in modules.keys() & names:
                del modules[name].weight
            for module in modules.values():
                vars(module).pop("_is_hf_initialized", None)
            twin.initialize_weights()
    except Exception as error:  # a model that cannot be built again can still be saved
        return next((name for name, module in modules.items() if module is getattr(error, "obj", None)), None)
    return None
