"""The layers that a model needs in floats, told by its structure and by transformers' public attributes."""

import re
from typing import Any

import torch
from torch import nn

# Heads of the models that hold their backbone's parts themselves, as T5 does.
_HEADS = ("classifier", "classification_head", "qa_outputs", "score")
_ROUTER = re.compile(r"(^|_)(router|expert_gate)(_|$)")
_GATE = re.compile(r"(^|_)(gate|gating|wg)$")


def reserved(model: nn.Module, head: bool) -> dict[nn.Module, str]:
    """Modules to leave as they are, with the reason. `head` releases the output layer and task heads."""
    reasons: dict[nn.Module, str] = {}

    def reserve(part: nn.Module, reason: str) -> None:
        for module in part.modules():
            reasons.setdefault(module, reason)

    for module in model.modules():
        for router in _routers(module):
            reserve(router, "a router, whose rounding would change the choice of experts")
        for layer in _rescaled(module):
            reserve(layer, "the model rescales its weight in place")
        for layer in _widened(module):
            reserve(layer, "the model keeps it in fp32")
    if not head:
        for output in output_layers(model):
            reserve(output, "the output layer")
        for module in model.modules():
            for part in _task_heads(module):
                reserve(part, "a task's head")
    return reasons


def output_layers(model: nn.Module) -> list[nn.Module]:
    models = [module for module in model.modules() if module is model or _is_pretrained(module)]
    outputs = [getattr(module, "get_output_embeddings", lambda: None)() for module in models]
    return [output for output in outputs if isinstance(output, nn.Module)]


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _task_heads(model: Any) -> list[nn.Module]:
    """What a transformers model holds beside its backbone, but for further models such as a vision tower."""
    if not _is_pretrained(model):
        return []
    parts = dict(model.named_children())
    if parts.pop(model.base_model_prefix, None) is None:
        return [part for name, part in parts.items() if name in _HEADS]
    return [part for part in parts.values() if not any(map(_is_pretrained, part.modules()))]


def _routers(module: nn.Module) -> list[nn.Module]:
    parts = dict(module.named_children())
    is_mixture = any(name.endswith("experts") for name in parts)
    return [part for name, part in parts.items() if _ROUTER.search(name) or (is_mixture and _GATE.search(name))]


def _rescaled(model: Any) -> list[nn.Module]:
    """RWKV divides these by powers of two, on its first call in eval mode."""
    if type(model).__name__ != "RwkvModel" or model.config.rescale_every <= 0:
        return []
    return [layer for block in model.blocks for layer in (block.attention.output, block.feed_forward.value)]


def _widened(model: Any) -> list[nn.Module]:
    """transformers loads some layers of a 16-bit model in fp32: T5's, for one, give results beyond fp16's range."""
    if not _is_pretrained(model):
        return []
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    wide: list[nn.Module] = [layer for layer in layers if layer.weight.dtype == torch.float32]
    return wide if len(wide) < len(layers) else []
