"""Reads the files of a checkpoint, which may be damaged or made to hurt. Nothing is unpickled or run."""

import glob
import json
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aiter_go._checkpoints import staging

CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG = "config.json", "hf_quant_config.json", "generation_config.json"
GPTQ_CONFIG = "quantize_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_CONFIG_BYTES, MAX_INDEX_BYTES = 16 << 20, 128 << 20
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")


def read_json(file: Path, limit: int = MAX_CONFIG_BYTES, kind: type = dict) -> Any:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing")
    if (size := file.stat().st_size) > limit:
        raise ValueError(f"{file} has {size} bytes, expected at most {limit >> 20} MiB")
    try:
        value = json.loads(file.read_bytes(), object_pairs_hook=_without_conflicts)  # from bytes, json reads any BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(
            f"{file} holds a {type(value).__name__}, expected a JSON {'object' if kind is dict else 'list'}"
        )
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return result


def recover(folder: Path) -> None:
    """Deals with what a killed save has left. A folder that cannot be written may still be read."""
    try:
        staging.recover(folder, CONFIG)
    except OSError as error:
        if not (folder / CONFIG).exists():
            raise OSError(f"{folder} has no {CONFIG}, and an unfinished save in .saving-*: {error}") from error
        warnings.warn(f"{folder} has .saving-*, which can be deleted unless a save is running: {error}", stacklevel=4)


@dataclass(frozen=True)
class Entry:
    """A tensor in a file, or one expert's part of it."""

    file: Path
    name: str
    mapped: Tensor  # takes no memory until it is read
    expert: int | None = None
    view: Callable[[Tensor], Tensor] | None = None  # of that expert's part

    def part(self, expert: int, view: Callable[[Tensor], Tensor] | None = None) -> "Entry":
        mapped = self.mapped[expert]
        return Entry(self.file, self.name, view(mapped) if view else mapped, expert, view)

    def __str__(self) -> str:
        return f"{self.file}: tensor {self.name}"


class Folder:
    """A local folder, or a model of the hub, whose weights are downloaded only once its config has been accepted."""

    def __init__(self, path: str | os.PathLike[str], subfolder: str | None = None, **hub_options: Any) -> None:
        self.name, self._hub_options = os.fspath(path), hub_options
        root, self._subfolder = Path(os.path.expanduser(path)), Path(subfolder or "")
        self.path = root / self._subfolder
        self._is_local = root.is_dir() and self.name != ""
        if root.is_file():
            raise NotADirectoryError(f"{self.name} is a file, expected the folder that holds {CONFIG}")
        if self._is_local:
            recover(self.path)
        else:
            self._pin()
        self._fetch([MODELOPT_CONFIG, GPTQ_CONFIG, GENERATION_CONFIG, INDEX])
        self.config = read_json(self.path / CONFIG)
        self._readers: dict[Path, Any] = {}

    def _pin(self) -> None:
        """As in transformers, the config's download tells the commit, so that all files are of one version."""
        from huggingface_hub import hf_hub_download

        config = self._subfolder / CONFIG
        self.path = self._download(hf_hub_download, filename=config.as_posix()).parent
        self._hub_options["revision"] = (self.path / CONFIG).parents[len(config.parts) - 1].name

    def _download(self, function: Callable[..., Any], **options: Any) -> Path:
        try:
            return Path(function(self.name, **options, **self._hub_options))
        except (OSError, ValueError) as error:
            message = f"{self.name!r} is not a folder, and could not be had from the model hub: {error}"
            raise FileNotFoundError(message) from error

    def _fetch(self, names: list[str]) -> None:
        self.fetch([glob.escape(name) for name in names])

    def fetch(self, globs: list[str]) -> None:
        """Downloads those files, if the model is on the hub."""
        if self._is_local:
            return
        from huggingface_hub import snapshot_download

        # The config is there already, and spares a warning where nothing else matches.
        patterns = [str(Path(glob.escape(str(self._subfolder)), pattern)) for pattern in [CONFIG, *globs]]
        self._download(snapshot_download, allow_patterns=patterns)

    def optional(self, name: str) -> dict[str, Any] | None:
        return read_json(self.path / name) if (self.path / name).exists() else None

    def entries(self) -> dict[str, Entry]:
        """All the tensors, by name."""
        # Like transformers, prefer the single file: its saver leaves an older index behind.
        index = self._index() if (self.path / INDEX).exists() and not (self.path / WEIGHTS).exists() else None
        shards = sorted(set(index.values())) if index else [WEIGHTS]
        self._fetch(shards)
        entries: dict[str, Entry] = {}
        for shard in shards:
            file = self.path / shard
            if not file.is_file():
                held = next((f"tensor {name}" for name in index or () if index and index[name] == shard), None)
                hint = f"{INDEX} lists it for {held}" if held else "only safetensors are read, never pickles"
                raise FileNotFoundError(f"{file} is missing: {hint}")
            for name, tensor in self._open(file).items():
                if index and index.get(name, shard) != shard:
                    continue  # an older copy, which the index has replaced
                if name in entries:
                    raise ValueError(f"{entries[name]} is also in {file}")
                entries[name] = Entry(file, name, tensor)
        for name, shard in (index or {}).items():
            if name not in entries or entries[name].file != self.path / shard:
                raise ValueError(f"{self.path / shard}: tensor {name} is missing, though {INDEX} lists it there")
        return entries

    def _index(self) -> dict[str, str]:
        file = self.path / INDEX
        index = read_json(file, MAX_INDEX_BYTES).get("weight_map")
        if not index or not isinstance(index, dict):
            raise ValueError(f"{file} has no weight_map, expected one from tensors to files")
        for name, shard in index.items():
            if not isinstance(shard, str) or not shard.endswith(".safetensors") or {"/", "\\", "\0", "*"} & set(shard):
                raise ValueError(f"{file} puts tensor {name} in {shard!r}, expected a .safetensors file beside it")
        return index

    def _open(self, file: Path) -> dict[str, Tensor]:
        from safetensors import SafetensorError, safe_open

        try:
            self._readers[file] = safe_open(file, "pt", backend="pread")
            with safe_open(file, "pt") as mapping:
                return _mapped(file, mapping)
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(f"{file} {_diagnosis(file)} ({error})") from None

    def read(self, entry: Entry) -> Tensor:
        """Unlike the pages of `entry.mapped`, its memory is freed with it."""
        if entry.mapped.dtype == torch.float4_e2m1fn_x2:  # safetensors 0.8 gets its shape right only when mapping
            return entry.mapped
        if entry.expert is None:
            return self._readers[entry.file].get_tensor(entry.name)
        from safetensors import safe_open

        with safe_open(entry.file, "pt") as mapping:  # a new one, whose pages go with it; a reader would read them all
            stored = mapping.get_tensor(entry.name)[entry.expert]
            part = entry.view(stored) if entry.view else stored
            return part.clone(memory_format=torch.contiguous_format).view(entry.mapped.shape)


def _mapped(file: Path, mapping: Any) -> dict[str, Tensor]:
    """`get_tensor` touches a tensor's first page, which can make megabytes resident. So it only shows each dtype.

    safetensors has checked that the tensors follow each other up to the end of the file.
    """
    end = file.stat().st_size
    whole = torch.from_file(str(file), size=end, dtype=torch.uint8, device="cpu")
    dtypes: dict[str, torch.dtype] = {}
    tensors = {}
    for name in reversed(mapping.offset_keys()):
        header = mapping.get_slice(name)
        dtype, shape = dtypes.get(header.get_dtype()), header.get_shape()
        if dtype is None or dtype == torch.float4_e2m1fn_x2 or end % dtype.itemsize:
            tensor = mapping.get_tensor(name)
            dtypes[header.get_dtype()] = tensor.dtype
        else:
            tensor = whole[end - math.prod(shape) * dtype.itemsize : end].view(dtype).view(shape)
        tensors[name], end = tensor, end - tensor.nbytes
    return dict(sorted(tensors.items()))


def _diagnosis(file: Path) -> str:
    """safetensors does not say which tensor a short file lacks."""
    with file.open("rb") as stream:
        start = stream.read(8)
        header_bytes = int.from_bytes(start, "little")
        if start == b"version ":
            return "is a Git LFS pointer, not the weights: run `git lfs pull`"
        try:
            header = json.loads(stream.read(min(header_bytes, MAX_CONFIG_BYTES)))
            data_bytes = file.stat().st_size - 8 - header_bytes
            ends = {name: value["data_offsets"][1] for name, value in header.items() if name != "__metadata__"}
            return f"is truncated in tensor {min((end, name) for name, end in ends.items() if end > data_bytes)[1]}"
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return "is truncated, damaged or not a safetensors file"
