"""The tools that make 4-bit checkpoints, one module each."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from aiter_go._checkpoints.files import CONFIG, Folder
from aiter_go._checkpoints.makers.autoawq import AutoAWQ
from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings
from aiter_go._checkpoints.makers.compressed_tensors import CompressedTensors
from aiter_go._checkpoints.makers.deepseek import DeepSeek
from aiter_go._checkpoints.makers.gpt_oss import GptOss
from aiter_go._checkpoints.makers.gptq import GPTQ
from aiter_go._checkpoints.makers.modelopt import ModelOpt
from aiter_go._checkpoints.makers.quark import Quark
from aiter_go._formats import Scheme

__all__ = ["MAKERS", "Layer", "Maker", "Recipe", "Settings", "check_layout", "choose", "find", "read"]

MAKERS = {
    maker.name: maker for maker in (CompressedTensors(), Quark(), ModelOpt(), AutoAWQ(), GPTQ(), GptOss(), DeepSeek())
}
# The first that can hold a model is the one to write it.
_DEFAULTS = ("gpt-oss", "awq", "compressed-tensors", "gptq", "modelopt")
_EXTRAS = {
    "input_order": "act-order",
    "input_factors": "scales for each input (pre_quant_scale)",
    "activation_scales": "AWQ's activation scales",
    "embeddings": "packed embeddings",
}


def find(folder: Folder) -> Recipe | None:
    """None for a checkpoint that is not quantized."""
    text = folder.config.get("text_config")
    for holder in (folder.config, text if isinstance(text, dict) else {}):
        if (settings := holder.get("quantization_config")) is not None:
            return read(settings, str(folder.path / CONFIG), holder)
    for maker in MAKERS.values():
        if maker.config_file and (settings := folder.optional(maker.config_file)) is not None:
            return read({"quant_method": maker.quant_method} | settings, str(folder.path / maker.config_file))
    return None


def read(settings: Any, source: str, config: Settings | None = None) -> Recipe:
    """`settings` is the `quantization_config` of the model's `config`."""
    try:
        for maker in MAKERS.values():
            if maker.claims(settings):
                outer = {key: config[key] for key in maker.config_keys if config and key in config}
                return dataclasses.replace(maker.read_config(outer | settings), source=source)
        method, known = settings.get("quant_method"), " or ".join(repr(each.quant_method) for each in MAKERS.values())
        raise ValueError(f"quant_method is {method!r}, which aiter_go cannot run: expected {known}")
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except (AttributeError, TypeError, LookupError, re.error) as error:
        raise ValueError(f"{source}: the quantization config is malformed ({type(error).__name__}: {error})") from None


def check_layout(layout: str, format: str) -> None:
    if layout not in MAKERS or format not in MAKERS[layout].formats:
        choices = " or ".join(repr(name) for name, maker in MAKERS.items() if format in maker.formats)
        raise ValueError(f"layout is {layout!r}, expected {choices} for layers in {format}")


def choose(layout: str | None, model_type: str, layers: dict[str, Scheme], extras: Collection[str] = ()) -> Maker:
    """The maker whose checkpoint is to hold those layers, and those of `Maker.extras`."""
    formats = sorted({scheme.format for scheme in layers.values()})

    def refusal(maker: Maker) -> str | None:
        lacking = [_EXTRAS[extra] for extra in sorted(extras) if extra not in maker.extras]
        return f"cannot hold the model's {lacking[0]}" if lacking else maker.refusal(model_type, layers)

    if layout is None:
        for maker in (MAKERS[name] for name in _DEFAULTS):
            if set(formats) <= set(maker.formats) and not refusal(maker):
                return maker
        parts = " and ".join([*formats, *(_EXTRAS[extra] for extra in sorted(extras))])
        raise ValueError(f"model has layers in {parts}, which no checkpoint holds together")
    for format in formats:
        check_layout(layout, format)
    if reason := refusal(MAKERS[layout]):
        raise ValueError(f"layout is {layout!r}, which {reason}")
    return MAKERS[layout]
