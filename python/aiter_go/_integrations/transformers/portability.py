"""Foresees where a checkpoint that aiter_go loads will fail in other programs."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from aiter_go._checkpoints.contents import MODULES
from aiter_go._checkpoints.makers import Settings
from aiter_go._checkpoints.makers.gpt_oss import GptOss
from aiter_go._checkpoints.makers.quark import Quark
from aiter_go._integrations.transformers.names import Names
from aiter_go._nn import float_experts
from aiter_go._nn.experts import Mixture
from aiter_go._nn.linear import QuantizedLinear


def warn_of(found: Iterable[str]) -> None:
    for obstacle in found:
        warnings.warn(f"aiter_go loads this checkpoint, but {obstacle}", stacklevel=3)


def obstacles_in(folder: Path, settings: Settings) -> Iterator[str]:
    """Those that the files beside the model cause."""
    # compressed-tensors decodes the weights in a hook, which a direct call of `forward` skips.
    if settings["quant_method"] == "compressed-tensors" and (folder / MODULES).exists():
        yield "sentence-transformers runs it only after aiter_go.install_in_transformers()"


def obstacles(model: Any, settings: Settings) -> Iterator[str]:
    """Why a checkpoint of `model` with that `quantization_config` will not work elsewhere."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}
    if settings["quant_method"] != "gptq" and any(layer._was_conv1d for layer in layers.values()):
        yield "transformers knows no packed Conv1D layers, and gives them random weights"
    elif settings["quant_method"] == "compressed-tensors" and (name := _read_by_init(model, list(layers))):
        towers = [tower for tower, module in model.named_modules() if _is_tower(model, module)]
        advice = next((f", unless {tower} is skipped" for tower in towers if name.startswith(f"{tower}.")), "")
        yield f"transformers will look for the float weight of {name} and fail{advice}"
    if settings["quant_method"] == "compressed-tensors" and (fault := _experts_fault(model, settings)):
        yield f"transformers {fault}"
    if settings["quant_method"] == "quark" and isinstance(model.get_output_embeddings(), QuantizedLinear):
        yield "vLLM reads no packed output layer in Quark's layout"
    has_experts = any(isinstance(module, Mixture) for module in model.modules())
    read_by_vllm = GptOss.quant_method, Quark.quant_method
    if has_experts and model.config.model_type == "gpt_oss" and settings["quant_method"] not in read_by_vllm:
        yield 'vLLM needs our plug-in for it: its own loader reads MXFP4 in the layouts "gpt-oss" and "quark"'


def _experts_fault(model: Any, settings: Settings) -> str | None:
    """transformers decodes experts while it stacks them: by the first group, and from codes and block scales alone."""
    names, first = Names(model), next(iter(settings["config_groups"].values()))
    for name, module in model.named_modules():
        packed = isinstance(module, Mixture)
        if not (packed or float_experts.is_float_experts(module)):
            continue
        stacks = any(names.is_converted(f"{name}.0.{leaves[0]}") for leaves in float_experts.PROJECTIONS)
        unstacks = float_experts.is_llama4(module.original[0] if packed else module)  # into layers like any other
        if not packed:
            if stacks or unstacks:
                return f"takes all experts for packed, and will misread {name}, which is in floats"
        elif unstacks:
            continue
        elif not stacks:
            return f"does not read the packed experts of {model.config.model_type}, and gives them random weights"
        elif first["weights"]["strategy"] == "tensor_group":
            return "drops the global scales of NVFP4 experts, and gives wrong results: it reads MXFP4 ones"
        elif not first["weights"]["symmetric"]:
            return "reads no zero points of experts, and will fail"
        elif not any(target == "Linear" or target.startswith(f"{name}.0.") for target in first["targets"]):
            return f"takes all experts for one format, and will misread {name}"
    return None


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
                module.__dict__.pop("_is_hf_initialized", None)
            twin.initialize_weights()
    except Exception as error:  # a model that cannot be built again can still be saved
        return next((name for name, module in modules.items() if module is getattr(error, "obj", None)), None)
    return None
