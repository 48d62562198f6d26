"""The tools that make 4-bit checkpoints, one module each."""

import re
from typing import Any

from aiter_go._checkpoints.files import CONFIG, Folder
from aiter_go._checkpoints.makers.autoawq import AutoAWQ
from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings
from aiter_go._checkpoints.makers.compressed_tensors import CompressedTensors
from aiter_go._checkpoints.makers.gpt_oss import GptOss
from aiter_go._checkpoints.makers.modelopt import ModelOpt
from aiter_go._checkpoints.makers.quark import Quark
from aiter_go._formats import Scheme

__all__ = ["MAKERS", "Layer", "Maker", "Recipe", "Settings", "check_layout", "choose", "find", "read"]

MAKERS = {maker.name: maker for maker in (CompressedTensors(), Quark(), ModelOpt(), AutoAWQ(), GptOss())}
_DEFAULTS = ("gpt-oss", "awq", "compressed-tensors")  # the first that can hold a model is the one to write it


def find(folder: Folder) -> Recipe | None:
    """None for a checkpoint that is not quantized."""
    text = folder.config.get("text_config")
    for holder in (folder.config, text if isinstance(text, dict) else {}):
        if (settings := holder.get("quantization_config")) is not None:
            return read(settings, str(folder.path / CONFIG))
    for maker in MAKERS.values():
        if maker.config_file and (settings := folder.optional(maker.config_file)) is not None:
            return read(settings | {"quant_method": maker.quant_method}, str(folder.path / maker.config_file))
    return None


def read(settings: Any, source: str) -> Recipe:
    try:
        for maker in MAKERS.values():
            if maker.claims(settings):
                return Recipe(maker, maker.read_config(settings), source)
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


def choose(layout: str | None, model_type: str, layers: dict[str, Scheme]) -> Maker:
    """The maker whose checkpoint is to hold those layers."""
    formats = sorted({scheme.format for scheme in layers.values()})
    if layout is None:
        for maker in (MAKERS[name] for name in _DEFAULTS):
            if set(formats) <= set(maker.formats) and not maker.refusal(model_type, layers):
                return maker
        raise ValueError(f"model has layers in {' and '.join(formats)}, which no checkpoint holds together")
    for format in formats:
        check_layout(layout, format)
    if reason := MAKERS[layout].refusal(model_type, layers):
        raise ValueError(f"layout is {layout!r}, which {reason}")
    return MAKERS[layout]
