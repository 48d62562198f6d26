"""Which files of a folder belong to its model: those that travel with it, and those that go when it is replaced."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from aiter_go._checkpoints.files import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, Folder, read_json
from aiter_go._checkpoints.makers import MAKERS
from aiter_go._messages import some

_MODEL = (
    *(CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS, "model-[0-9]*-of-[0-9]*.safetensors"),
    *(maker.config_file for maker in MAKERS.values() if maker.config_file),
)
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "additional_chat_templates"),
)
MODULES = "modules.json"  # sentence-transformers' list of what runs after the model, each in a folder
_COMPANIONS = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "chat_template.json"),
    *("audio_tokenizer_config.json", MODULES, "sentence_*_config.json", "config_sentence_transformers.json"),
)
_ADAPTER = "adapter_config.json"
_MODULE_FOLDER = "[0-9]*_*"


def _named(folder: Path, patterns: Iterable[str]) -> set[str]:
    names = [file.name for file in folder.iterdir()] if folder.is_dir() else []
    return {name for pattern in patterns for name in names if fnmatchcase(name, pattern)}


def _companions(folder: Path) -> set[str]:
    """What the model needs beside its tokenizer: processors, and sentence-transformers' modules."""
    names = _named(folder, _COMPANIONS)
    if MODULES in names:
        listed = [module.get("path") for module in read_json(folder / MODULES, kind=list) if isinstance(module, dict)]
        names |= {name for name in _named(folder, [_MODULE_FOLDER]) if name in listed}
    return names


def _owned(folder: Path) -> set[str]:
    return _named(folder, _MODEL + _TOKENIZER) | _companions(folder)


def fetch_companions(folder: Folder) -> None:
    folder.fetch([*_COMPANIONS, f"{_MODULE_FOLDER}/*"])


def has_tokenizer(folder: Folder) -> bool:
    folder.fetch(["tokenizer_config.json", "tokenizer.json"])
    return bool(_named(folder.path, _TOKENIZER))


def copy_companions(source: Path, target: Path) -> None:
    for name in _companions(source) - _named(target, ["*"]):
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source / name, target / name)


def resolve_target(path: str | os.PathLike[str]) -> Path:
    """The folder to save in. Unresolved, `m/new/..` would pass for absent until saving has made `m/new`."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def shares_weights(source: Path, target: Path) -> bool:
    """Whether saving in `target` would remove weights of `source`, however the two are spelled or linked."""
    if target.is_dir() and source.samefile(target):
        return True
    going = [file for name in _owned(target) for file in [target / name, *(target / name).rglob("*")]]
    return bool(_identities(source.glob("*.safetensors")) & _identities(going))


def _identities(files: Iterable[Path]) -> set[tuple[int, int]]:
    return {(status.st_dev, status.st_ino) for status in (file.stat() for file in files if file.is_file())}


def check_target(folder: Path) -> dict[str, Any] | None:
    """Refuses a folder that holds something else under a model's names. Returns the config of the model in it."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, expected a folder")
    if pickled := _named(folder, ["pytorch_model*.bin"]):
        raise _foreign(folder, pickled, "weights that would be left without their config")
    present = _named(folder, _MODEL)
    if CONFIG not in present:
        if weights := {name for name in present if ".safetensors" in name}:
            raise _foreign(folder, weights, f"but no {CONFIG}")
        return None
    try:
        config = read_json(folder / CONFIG)
    except (ValueError, FileNotFoundError):
        config = {}
    if "model_type" not in config:
        raise _foreign(folder, [CONFIG], "which is no transformers model's")
    return config


def _foreign(folder: Path, names: Iterable[str], remark: str) -> FileExistsError:
    return FileExistsError(f"{folder} holds {some(sorted(names))}, {remark}: expected another folder to save in")


def leaving(folder: Path, new: Path, whole: bool) -> set[str]:
    """The names that go from `folder`, so that it holds the model in `new` alone.

    Unless `new` is `whole`, a tokenizer or processor that was saved apart, for this model, stays where none arrives.
    """
    old, arriving = check_target(folder), _named(new, ["*"])
    if old is None:
        taken = _owned(folder) if whole else arriving & _named(folder, _TOKENIZER)
        _, different, missing = filecmp.cmpfiles(folder, new, taken, shallow=False)
        if different or missing:
            raise _foreign(folder, different + missing, "which belongs to no model there")
    elif whole or not _is_for(folder, new):
        if adapter := _named(folder, [_ADAPTER]):
            raise _foreign(folder, adapter, "whose adapter transformers would put on the new model")
        return _owned(folder)
    kinds = [_named(folder, _MODEL), _named(folder, _TOKENIZER), _companions(folder)]
    return {name for kind in kinds if kind & arriving or CONFIG in kind for name in kind}


def has_own_companions(folder: Path, new: Path) -> bool:
    """Whether `folder` has processors or modules for the model in `new`, which are newer than those of its source."""
    return bool(_companions(folder)) and _is_for(folder, new)


def _is_for(folder: Path, new: Path) -> bool:
    if not ((folder / CONFIG).exists() and (new / CONFIG).exists()):
        return True
    return _essence(read_json(folder / CONFIG)) == _essence(read_json(new / CONFIG))


def _essence(config: dict[str, Any]) -> dict[str, Any]:
    """Versions of transformers write different defaults, so two configs of one model agree in little more than this."""
    text = config.get("text_config")
    values = (text if isinstance(text, dict) else {}) | config
    return {key: values.get(key) for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")}
