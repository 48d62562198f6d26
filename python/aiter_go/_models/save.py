"""Saves a transformers model with packed layers."""

import json
import os
from pathlib import Path
from typing import Any

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import CONFIG
from aiter_go._checkpoints.staging import staged
from aiter_go._models.load import require_libraries
from aiter_go._nn.linear import QuantizedLinear


def save_pretrained(
    model: Any,
    path: str | os.PathLike[str],
    *,
    layout: str | None = None,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Saves a transformers model with packed layers, and `tokenizer` if given, in the folder `path`.

    `layout` is "compressed-tensors" (MXFP4 and NVFP4; their default), "quark" (MXFP4), "modelopt" (NVFP4), "awq", or
    "gpt-oss" (the default for that model's experts). A checkpoint in `path` is replaced once the new one is complete.
    """
    require_libraries()
    from transformers import PreTrainedModel

    from aiter_go._integrations.transformers.quantizer import Quantizer, attach

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}, expected a transformers model: others have state_dict()")
    if not any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise ValueError("model has no QuantizedLinear, expected some: see quantize_model")
    attach(model)
    quantizer = model.hf_quantizer
    if not isinstance(quantizer, Quantizer) or getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("model has an adapter or another library's quantized layers, expected neither")
    with staged(Path(path).expanduser()) as stage:
        quantizer.layout = layout
        try:
            model.save_pretrained(stage, max_shard_size=max_shard_size)
        finally:
            quantizer.layout, written = None, vars(model.config).pop("quantization_config", None)
        for name, content in makers.read(written, CONFIG).maker.extra_files(written).items():
            (stage / name).write_text(json.dumps(content, indent=2) + "\n")
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
