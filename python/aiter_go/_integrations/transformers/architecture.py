"""Turns a checkpoint's configs into transformers' objects."""

import copy
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from aiter_go._checkpoints.files import CONFIG, GENERATION_CONFIG, Folder

_MAX_COUNTS = {r"(^|_)(layers|n_layer|depth)$": 1024, r"(^|_)experts$": 1 << 16, r"^num_labels$": 1 << 22}  # by key
_TASKS = {  # by the end of a class's name
    "ForConditionalGeneration": ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    "ForSequenceClassification": ("SEQUENCE_CLASSIFICATION",),
    "ForTokenClassification": ("TOKEN_CLASSIFICATION",),
    "ForMaskedLM": ("MASKED_LM",),
    "": ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"),
}


def architecture(folder: Folder, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class, and its config without the maker's quantization.

    Removes from `keywords` those that it uses: `config`, and any of the config's own fields, such as `use_cache`.
    """
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
        config.architectures = config.architectures or folder.config.get("architectures")
        for holder in (config, getattr(config, "text_config", config)):
            vars(holder).pop("quantization_config", None)
        for name in [name for name in keywords if hasattr(config, name)]:
            setattr(config, name, keywords.pop(name))
    elif given is None or isinstance(given, str | os.PathLike):
        config = _read(folder if given is None else Folder(given), keywords)
    else:
        raise TypeError(f"config is a {type(given).__name__}, expected a transformers config or its folder")
    if (model_class := _model_class(config)) is None:
        found = f"architectures is {config.architectures!r}"
        raise ValueError(f"{folder.path / CONFIG}: {found}, expected a {config.model_type} class of transformers")
    return model_class, config


def _model_class(config: Any) -> Any:
    """A checkpoint that came with code of its own may spell the name otherwise: then its task tells the class."""
    name = str((config.architectures or ["-"])[0])
    named = getattr(transformers, name, None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    for ending, tasks in _TASKS.items():
        for task in tasks * name.endswith(ending):
            if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
                return classes[type(config)]
    return None


def _check_counts(file: Path, values: dict[str, Any]) -> None:
    """transformers would build them all before any other check."""
    pending = [values]
    while pending:
        for key, value in pending.pop().items():
            if isinstance(value, dict):
                pending.append(value)
            for pattern, most in _MAX_COUNTS.items():
                if isinstance(value, int) and value > most and re.search(pattern, key):
                    raise ValueError(f"{file}: {key} is {value}, expected at most {most}")


def _read(folder: Folder, keywords: dict[str, Any]) -> Any:
    file, values = folder.path / CONFIG, dict(folder.config)
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        known = f"one that transformers {transformers.__version__} knows (a checkpoint's own code is never run)"
        raise ValueError(f"{file}: model_type is {kind!r}, expected {known}")
    _check_counts(file, values)
    values.pop("quantization_config", None)
    if isinstance(text := values.get("text_config"), dict):
        values["text_config"] = {key: value for key, value in text.items() if key != "quantization_config"}
    if values.get("time_step_limit") == [0, 1e308]:  # Mamba's infinity, as strict JSON has it: too large for torch
        values["time_step_limit"] = [0.0, math.inf]
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        values = config_class._decode_special_floats(values)
        config, unused = config_class.from_dict(values, return_unused_kwargs=True, **keywords)
    except Exception as error:  # each config class has checks of its own
        raise ValueError(f"{file} does not describe a {kind} model ({type(error).__name__}: {error})") from error
    for name in keywords.keys() - unused.keys():
        del keywords[name]
    return config


def check_buildable(folder: Folder, model_class: Any, config: Any) -> None:
    """After a failure, tells whether the config is at fault, and not the caller's keywords."""
    try:
        with torch.device("meta"):
            model_class(config)
    except Exception as error:
        raise ValueError(f"{folder.path / CONFIG} gives no {model_class.__name__}: {error!r}") from error


def generation_config(folder: Folder) -> Any:
    values = folder.optional(GENERATION_CONFIG)
    try:
        return None if values is None else transformers.GenerationConfig.from_dict(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.path / GENERATION_CONFIG}: {error}") from error
