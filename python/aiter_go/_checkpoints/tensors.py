"""Finds, checks and reads the tensors of quantized layers, for any maker. It needs no model."""

import dataclasses
import math
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass

import torch

from aiter_go._checkpoints import fp8
from aiter_go._checkpoints.files import Entry, Folder
from aiter_go._checkpoints.int4 import BadValues
from aiter_go._checkpoints.makers import Layer, Maker, Recipe
from aiter_go._formats import Packed, Scheme
from aiter_go._formats.packed import as_bytes, check_tensor
from aiter_go._messages import some

_KV_CACHE = re.compile(r"\.([kvq]_(scale|zero_point)|[kv]_bias|prob_output_scale|[kvq]_proj\.output_scale)$")
_FOR_ACTIVATIONS = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale")
_CODES = (torch.uint8, torch.int8, torch.int32)
_SCALARS = ("global_scale", "input_scale")


@dataclass(frozen=True)
class PackedLayer:
    """The checked tensors of a layer with 4-bit weights."""

    folder: Folder
    maker: Maker
    scheme: Scheme
    shape: tuple[int, int]
    entries: dict[str, Entry]  # by role

    def read(self, device: torch.device | str) -> Packed:
        stored = {role: as_bytes(self.folder.read(entry)).to(device) for role, entry in self.entries.items()}
        stored |= {role: stored[role].reshape(()) for role in _SCALARS if role in stored}
        if "global_scale" in stored and not _is_usable(value := stored["global_scale"].item()):
            raise ValueError(f"{self.entries['global_scale']} is {value}, expected a positive number")
        try:
            packed = self.maker.to_packed(stored, self.scheme, *self.shape)
        except BadValues as error:
            role, problem = error.args
            raise ValueError(f"{self.entries[role]} {problem}") from None
        if not self.scheme.spec.has_finite_scales(packed.tensors):
            raise ValueError(f"{self.entries['scales']} holds NaN or infinity, expected finite scales")
        if "input_factors" in stored and not stored["input_factors"].isfinite().all():
            raise ValueError(f"{self.entries['input_factors']} holds NaN or infinity, expected finite scales")
        return packed

    def weights_only(self) -> "PackedLayer":
        entries = {role: entry for role, entry in self.entries.items() if role != "input_scale"}
        return dataclasses.replace(self, scheme=dataclasses.replace(self.scheme, activations=False), entries=entries)

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        n, k = self.shape
        packed = self.read("cpu").window(range(n + -n % self.scheme.spec.word), range(k + -k % self.scheme.block))
        return packed.decode(dtype)[:n, :k].contiguous()


class Contents:
    """The tensors of a quantized checkpoint.

    `packed` and `fp8` have the names of its quantized layers, each with a tensor to name in errors. `take`, `take_fp8`
    and `drop` remove a layer's tensors from `entries`. Call `finish` after the last.
    """

    def __init__(self, folder: Folder, recipe: Recipe, activations: bool | None = None) -> None:
        self.folder, self.recipe, self.activations = folder, recipe, activations
        self.entries = recipe.maker.split(folder.entries())
        self.packed: dict[str, Entry] = {}
        self.fp8: dict[str, Entry] = {}
        self._kv_cache = [self.entries.pop(name) for name in list(self.entries) if _KV_CACHE.search(name)]
        self._taken: set[str] = set()
        self._uncalibrated: list[str] = []
        self._suffixes: dict[str, list[str]] = defaultdict(list)
        codes, scales = recipe.maker.suffixes["codes"], recipe.maker.suffixes["scales"]
        for name, entry in self.entries.items():
            layer, _, suffix = name.rpartition(".")
            self._suffixes[layer].append(suffix)
            if suffix == "input_rotation":
                raise ValueError(f"{entry} means a run-time rotation, which aiter_go cannot run")
            if suffix == "weight" and entry.mapped.dtype in fp8.DTYPES:
                self.fp8[layer] = entry
            elif (suffix == codes and as_bytes(entry.mapped).dtype in _CODES) or (
                suffix == scales and entry.mapped.dim() > 1
            ):
                self.packed[layer] = entry
        for layer in self.fp8:
            self.packed.pop(layer, None)
        if not self.packed:
            raise ValueError(f"{recipe.source} says {recipe.maker.name}, but no tensor is packed in that layout")

    def take(
        self, name: str, shape: tuple[int, int] | None = None, kind: str = "Linear", activations: bool = True
    ) -> PackedLayer:
        """The layer must have weights of `shape`, if given. Without `activations` it is never W4A4."""
        maker = self.recipe.maker
        keys = {role: f"{name}.{suffix}" for role, suffix in maker.suffixes.items()}
        found = {role: as_bytes(self.entries[key].mapped) for role, key in keys.items() if key in self.entries}
        for role in ("codes", "scales"):
            if role not in found:
                raise ValueError(
                    f"{self.packed[name].file}: tensor {keys[role]} is missing, which a packed layer needs"
                )
            if shape is None and found[role].dim() != 2:
                raise ValueError(f"{self.entries[keys[role]]} has shape {list(found[role].shape)}, expected a matrix")
        format = maker.format_of(found)
        n, k = shape or maker.sizes(format, found)
        scheme = self.recipe.scheme(Layer(name, kind, k), format)
        if not activations or self.activations is not None:
            scheme = dataclasses.replace(scheme, activations=activations and bool(self.activations))
        if scheme.needs_input_scale and not self._is_calibrated(keys["input_scale"]):
            self._uncalibrated.append(keys["input_scale"])
            scheme = dataclasses.replace(scheme, activations=False)
        taken = {}
        for role, (expected, dtypes) in maker.shapes(scheme, n, k, found).items():
            if role not in found:
                raise ValueError(
                    f"{self.packed[name].file}: tensor {keys[role]} is missing, which a layer in {scheme} needs"
                )
            taken[role] = self.entries.pop(keys[role])
            check_tensor(taken[role], found[role], expected, dtypes, f"{scheme} [{n}, {k}]")
        self._taken.add(name)
        return PackedLayer(self.folder, maker, scheme, (n, k), taken)

    def _is_calibrated(self, key: str) -> bool:
        """An expert that calibration never reached has no input scale, or 0, or infinity."""
        entry = self.entries.get(key)
        return entry is not None and (entry.mapped.numel() != 1 or _is_usable(self.folder.read(entry).item()))

    def take_fp8(self, name: str) -> fp8.FP8Layer:
        codes = self.entries.pop(f"{name}.weight")
        key = next((key for suffix in fp8.SCALES if (key := f"{name}.{suffix}") in self.entries), None)
        if key is None:
            message = f"has dtype {codes.mapped.dtype}, expected floats, as tensor {name}.{fp8.SCALES[0]} is missing"
            raise ValueError(f"{codes} {message}")
        self._taken.add(name)
        return fp8.FP8Layer.checked(self.folder, codes, self.entries.pop(key), self.recipe.blocks)

    def take_kv_cache(self) -> list[Entry]:
        """The scales of a quantized KV cache, for an engine that has one."""
        taken, self._kv_cache = self._kv_cache, []
        return taken

    def drop(self, name: str) -> None:
        """Without checking it."""
        for suffix in self._suffixes[name]:
            self.entries.pop(f"{name}.{suffix}", None)

    def finish(self) -> None:
        """Refuses what else lies within the layers that were taken, as it could change their results."""
        for name, entry in list(self.entries.items()):
            parts = name.split(".")
            depth = next((i for i in range(len(parts) - 1, 0, -1) if ".".join(parts[:i]) in self._taken), None)
            if depth is None or (suffix := ".".join(parts[depth:])) == "bias":
                continue
            if suffix not in _FOR_ACTIVATIONS and not (suffix == "weight_zero_point" and self.is_zero(entry)):
                raise ValueError(f"{entry} has no place in a quantized layer that aiter_go can run")
            del self.entries[name]
        if dropped := self._kv_cache:
            message = f"{dropped[0]} and {len(dropped) - 1} more KV cache scales are unused: the cache stays in floats"
            warnings.warn(message, stacklevel=2)
        if self._uncalibrated:
            message = "is missing or not a positive number: those layers run with float activations"
            warnings.warn(f"{self.folder.path}: tensor {some(self._uncalibrated)} {message}", stacklevel=2)

    def is_zero(self, entry: Entry) -> bool:
        return not self.folder.read(entry).float().any()


def _is_usable(scale: float) -> bool:
    """Whether fp32 holds it and its reciprocal, one of which each maker stores."""
    return 2.0**-128 < scale < math.inf
