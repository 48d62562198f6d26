"""Turns a checkpoint's configs into transformers' objects."""

from typing import Any

import torch
import transformers

from aiter_go._checkpoints.files import CONFIG, GENERATION_CONFIG, Folder

MAX_BLOCKS = 1024


def architecture(folder: Folder) -> tuple[Any, Any]:
    """The model's class, and its config without the maker's quantization."""
    file, values = folder.path / CONFIG, dict(folder.config)
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        known = f"one that transformers {transformers.__version__} knows (a checkpoint's own code is never run)"
        raise ValueError(f"{file}: model_type is {kind!r}, expected {known}")
    for key in ("num_hidden_layers", "n_layer", "num_layers"):  # transformers would build them all before any check
        if isinstance(values.get(key), int) and values[key] > MAX_BLOCKS:
            raise ValueError(f"{file}: {key} is {values[key]}, expected at most {MAX_BLOCKS}")
    values.pop("quantization_config", None)
    if isinstance(text := values.get("text_config"), dict):
        values["text_config"] = {key: value for key, value in text.items() if key != "quantization_config"}
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        config = config_class.from_dict(config_class._decode_special_floats(values))
        named = getattr(transformers, (config.architectures or ["-"])[0], None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named, config
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class], config
    except Exception as error:  # each config class has checks of its own
        raise ValueError(f"{file} does not describe a {kind} model ({type(error).__name__}: {error})") from error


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
