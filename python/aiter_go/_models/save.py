"""Writes a checkpoint so that a failure leaves the one that was there."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiter_go._models import settings
from aiter_go._models.files import CONFIG, GENERATION_CONFIG, INDEX, MODELOPT_CONFIG
from aiter_go._models.linear import QuantizedLinear
from aiter_go._models.load import require_libraries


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

    from aiter_go._models import hooks

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}, expected a transformers model: others have state_dict()")
    if not any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise ValueError("model has no QuantizedLinear, expected some: see quantize_model")
    hooks.attach(model)
    quantizer = model.hf_quantizer
    if not isinstance(quantizer, hooks.Quantizer) or getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("model has an adapter or another library's quantized layers, expected neither")
    with _staged(Path(path).expanduser()) as stage:
        quantizer.layout = layout
        try:
            model.save_pretrained(stage, max_shard_size=max_shard_size)
        finally:
            quantizer.layout, written = None, vars(model.config).pop("quantization_config", None)
        if layout == "modelopt":
            (stage / MODELOPT_CONFIG).write_text(json.dumps(settings.modelopt_file(written), indent=2) + "\n")
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder whose files replace the checkpoint in `folder` if all goes well. Other files stay."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, expected a folder")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # inside, as `folder` may be a mount point
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _exchange(folder, new, old)
        shutil.rmtree(old)
    finally:
        if not (old.exists() and any(old.iterdir())):  # what could not be put back must not be deleted
            shutil.rmtree(work)
        if created and not any(folder.iterdir()):
            folder.rmdir()


def _exchange(folder: Path, new: Path, old: Path) -> None:
    """The config leaves first and arrives last, so that no reader can find a mix of two checkpoints."""
    arriving = sorted((file.name for file in new.iterdir()), key=lambda name: name == CONFIG)
    for name in arriving:
        if (new / name).is_file():
            (new / name).chmod(new.stat().st_mode & 0o666)  # safetensors ignores the umask
            with (new / name).open("rb") as file:
                os.fsync(file.fileno())
    stale = {*arriving, MODELOPT_CONFIG, GENERATION_CONFIG, INDEX}
    present = sorted((file.name for file in folder.iterdir()), key=lambda name: name != CONFIG)
    leaving = [name for name in present if name in stale or re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name)]
    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    started = 0
    try:
        for started, (source, target) in enumerate(moves, 1):  # noqa: B007
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
