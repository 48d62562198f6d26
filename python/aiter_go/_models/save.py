"""Saves a transformers model with packed layers."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiter_go._checkpoints import contents, makers
from aiter_go._checkpoints.files import CONFIG, recover
from aiter_go._checkpoints.staging import staged
from aiter_go._models.load import require_libraries
from aiter_go._nn.mixtures import has_packed_weights


def save_pretrained(
    model: Any,
    path: str | os.PathLike[str],
    *,
    layout: str | None = None,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Saves a transformers model with packed layers, and `tokenizer` or a processor if given, in the folder `path`.

    `layout` is "compressed-tensors" (any format; the default for FP4), "quark" (MXFP4), "modelopt" (NVFP4), "awq"
    (int4, its default), "gptq" (int4), or "gpt-oss" (the default for that model's experts). A checkpoint in `path` is
    replaced once the new one is complete.
    """
    save(model, contents.resolve_target(path), layout, tokenizer, max_shard_size)


def save(
    model: Any, folder: Path, layout: str | None, tokenizer: Any, max_shard_size: int | str = "5GB", whole: bool = False
) -> None:
    """With `whole`, nothing of the model was saved apart: see `contents.leaving`."""
    require_libraries()
    from transformers import PreTrainedModel

    from aiter_go._integrations.transformers import portability
    from aiter_go._integrations.transformers.quantizer import Quantizer, attach

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}, expected a transformers model: others have state_dict()")
    if not has_packed_weights(model):
        raise ValueError("model has no QuantizedLinear, expected some: see quantize_model")
    attach(model)
    quantizer = model.hf_quantizer
    if not isinstance(quantizer, Quantizer) or getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("model has an adapter or another library's quantized layers, expected neither")
    recover(folder)
    contents.check_target(folder)
    with _naming(folder), staged(folder, CONFIG, lambda new: contents.leaving(folder, new, whole)) as stage:
        quantizer.layout = layout
        try:
            model.save_pretrained(stage, max_shard_size=max_shard_size)
        finally:
            quantizer.layout, written = None, vars(model.config).pop("quantization_config", None)
        for name, content in makers.read(written, CONFIG).maker.extra_files(written).items():
            (stage / name).write_text(json.dumps(content, indent=2) + "\n")
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
        if (source := _source(model)) and (whole or not contents.has_own_companions(folder, stage)):
            contents.copy_companions(source, stage)
    portability.warn_of(portability.obstacles_in(folder, written))


def _source(model: Any) -> Path | None:
    """The folder that the model was loaded from, which for one of the hub is in the cache."""
    from huggingface_hub import try_to_load_from_cache

    name = getattr(model, "_loaded_from", None) or model.name_or_path
    if not name:
        return None
    if (Path(name) / CONFIG).is_file():
        return Path(name)
    try:
        cached = try_to_load_from_cache(name, CONFIG, revision=getattr(model.config, "_commit_hash", None))
    except ValueError:  # a folder that is gone
        return None
    return Path(cached).parent if isinstance(cached, str) else None


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    """A failed write names no file, and safetensors and tokenizers do not even raise an OSError."""
    from safetensors import SafetensorError

    try:
        yield
    except Exception as error:
        if type(error) in (Exception, SafetensorError) or (type(error) is OSError and not error.filename):
            raise OSError(f"{folder} could not be written: {error}") from error
        raise
