"""Loads a transformers model with packed layers, without ever holding their floats all at once."""

import copy
import dataclasses
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._models import convert, layouts, recipes
from aiter_go._models.experts import PROJECTIONS, Experts, is_fused_experts
from aiter_go._models.files import CONFIG, HUB_OPTIONS, Entry, Folder
from aiter_go._models.linear import QuantizedLinear, float_weight, is_conv1d, is_plain_linear
from aiter_go._models.packed import FLOATS, Packed, Scheme, pack


def from_pretrained(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    activations: bool | None = None,
    skip: str | Iterable[str] = (),
    head: bool = False,
    group_size: int | None = None,
    dtype: torch.dtype | str | None = None,
    verbose: bool = True,
    **kwargs: Any,
) -> Any:
    """Loads a Quark, compressed-tensors, ModelOpt, AutoAWQ or gpt-oss checkpoint from a folder or the model hub.

    The result is a transformers model whose weights stay in 4 bits. Its layers are W4A4 where the config says so,
    unless `activations` is False. With `format`, `path` is a float checkpoint instead, which is quantized layer by
    layer as `quantize_model` would. `dtype` is that of activations and other weights. `revision`, `token`, `cache_dir`,
    `local_files_only` and `force_download` go to the hub, and other keywords, such as `device_map`, to transformers.
    """
    require_libraries()
    from aiter_go._models import hooks

    folder = Folder(path, **{name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs})
    recipe = recipes.find(folder)
    if recipe is None and format is None:
        raise ValueError(f"{folder.path / CONFIG} has no quantization_config: pass a format to quantize the model")
    if recipe is not None and (format is not None or skip or head or group_size is not None):
        raise ValueError(f"{folder.name} is quantized already: expected no format, skip, head or group_size")
    model_class, config = hooks.architecture(folder)
    dtype = _choose_dtype(dtype or kwargs.pop("torch_dtype", None), config.dtype, recipe)
    try:
        with torch.device("meta"):
            skeleton = model_class(copy.deepcopy(config))
    except Exception as error:
        raise ValueError(f"{folder.path / CONFIG} gives no {model_class.__name__}: {error!r}") from error
    plan = None if format is None else convert.choose(skeleton, format, bool(activations), skip, head, group_size)

    job = _Job(folder, skeleton, hooks.Names(skeleton))
    if recipe is not None:
        job.take_packed(recipe, activations)
    elif plan is not None:
        job.take_floats(plan, dtype)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name: entry.mapped for name, entry in job.entries.items()},
        quantization_config=hooks.Request(job.swap),
        generation_config=kwargs.pop("generation_config", None) or hooks.generation_config(folder),
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # `check` names the file
        **kwargs,
    )
    job.check(model, report)
    job.fill(model, verbose)
    if plan is not None:
        rest = {name: aliases for name, aliases in plan.layers.items() if name not in job.layers}
        convert.apply(model, dataclasses.replace(plan, layers=rest), verbose)
        if verbose:
            print(plan.summary(model), file=sys.stderr)
    model.name_or_path = model.config.name_or_path = folder.name
    return model


def require_libraries() -> None:
    for name in ("transformers", "safetensors", "huggingface_hub"):
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"checkpoints need {name}: install aiter_go with its extra, as aiter_go[models]")


def _choose_dtype(wanted: Any, stored: Any, recipe: recipes.Recipe | None) -> torch.dtype:
    if wanted in (None, "auto"):
        # fp32 activations get no tensor cores, so they are kept only where someone has saved a packed model so.
        if stored in (FLOATS if recipe else FLOATS[:2]):
            return stored
        return torch.float16 if recipe and recipe.layout == "awq" else torch.bfloat16
    dtype = getattr(torch, wanted, wanted) if isinstance(wanted, str) else wanted
    if dtype not in FLOATS:
        raise ValueError(f"dtype is {wanted!r}, expected bfloat16, float16 or float32")
    return dtype


class _Job:
    """Takes the packed layers' tensors for itself, and leaves the rest in `entries` for transformers to load."""

    def __init__(self, folder: Folder, skeleton: nn.Module, names: Any) -> None:
        self.folder, self.skeleton, self.names = folder, skeleton, names
        self.entries = folder.entries()
        self.experts: dict[str, tuple[str, ...]] = {}
        self.layers: dict[str, tuple[Scheme, Callable[[torch.device], Packed]]] = {}

    def take_packed(self, recipe: recipes.Recipe, activations: bool | None) -> None:
        layouts.screen(self.entries)
        if recipe.layout == "gpt-oss":
            layouts.split_experts(self.entries)
        stored = layouts.packed_layers(self.entries, recipe.layout)
        if not stored:
            raise ValueError(f"{recipe.source} says {recipe.layout}, but no tensor is packed in that layout")
        for name, witness in stored.items():
            target = self._expert(name, stored) or (None if self.names.is_converted(name) else self.names.module(name))
            module = _submodule(self.skeleton, target)
            if target is None or not is_plain_linear(module):
                model = type(self.skeleton).__name__
                raise ValueError(f"{witness} is packed, but {name} is no linear layer or expert of this {model}")
            n, k = float_weight(module).shape
            scheme = recipe.scheme(recipes.Layer(name, "Conv1D" if is_conv1d(module) else "Linear", k))
            if scheme is None:
                raise ValueError(f"{witness} is packed, but {recipe.source} leaves {name} in floats")
            if activations is False:
                self.entries.pop(f"{name}.{layouts.SUFFIXES[recipe.layout].get('input_scale')}", None)
            if activations is not None:
                scheme = dataclasses.replace(scheme, activations=activations)
            taken = layouts.take(self.entries, name, recipe.layout, scheme, n, k)
            self.layers[target] = scheme, partial(layouts.read, self.folder, taken, recipe.layout, scheme)

    def _expert(self, name: str, stored: dict[str, Entry]) -> str | None:
        """The model's name for one layer of one expert. The first of a mixture has it taken apart."""
        match = re.fullmatch(r"(.*)\.(\d+\.\w+)", name)
        mixture = match and self.names.module(match[1])
        if not match or not mixture:
            return None
        if is_fused_experts(self.skeleton.get_submodule(mixture)):
            projections = next((each for each in PROJECTIONS if f"{match[1]}.0.{each[0]}" in stored), PROJECTIONS[1])
            self.experts[mixture] = projections
            _take_apart(self.skeleton, mixture, projections)
        return f"{mixture}.{match[2]}" if mixture in self.experts else None

    def take_floats(self, plan: convert.Plan, dtype: torch.dtype) -> None:
        """Takes the weights that the checkpoint holds just as their layers do."""
        taken = {}
        for key in [key for key in self.entries if key.endswith(".weight")]:
            name = key.removesuffix(".weight")
            target = self.names.module(name)
            if plan.layers.get(target) == [target] and not self.names.is_converted(name):
                entry, shape = self.entries.pop(key), self.skeleton.get_parameter(f"{target}.weight").shape
                _check_float(entry, shape)
                taken[target] = entry

        def weight(name: str) -> Tensor:
            stored = self.folder.read(taken[name]).to(dtype)
            return stored.T if is_conv1d(self.skeleton.get_submodule(name)) else stored

        def read(name: str, device: torch.device) -> Packed:
            return pack(weight(name).to(device), plan.scheme, largest[name])

        largest = convert.measure(taken, weight)
        self.layers = {name: (plan.scheme, partial(read, name)) for name in taken}

    def swap(self, model: nn.Module) -> None:
        for name, projections in self.experts.items():
            _take_apart(model, name, projections)
        for name, (scheme, _) in self.layers.items():
            model.set_submodule(name, QuantizedLinear._in_place_of(model.get_submodule(name), scheme))

    def check(self, model: nn.Module, report: dict[str, Any]) -> None:
        """transformers only warns of these, and makes up what it lacks."""

        def find(key: str) -> object:
            found = (entry for name, entry in self.entries.items() if key.endswith(name) or name.endswith(key))
            return self.entries.get(key) or next(found, f"{self.folder.path}: tensor {key}")

        # With a quantizer, some versions of transformers take a tensor of any shape.
        wanted, got = self.skeleton.state_dict(), model.state_dict()
        shapes = [(key, got[key].shape, wanted[key].shape) for key in got.keys() & wanted.keys()]
        for key, shape, expected in sorted(row for row in [*report["mismatched_keys"], *shapes] if row[1] != row[2]):
            raise ValueError(f"{find(key)} has shape {list(shape)}, expected {list(expected)} from {CONFIG}")
        if missing := sorted(report["missing_keys"]):
            files = convert.some(sorted({str(entry.file) for entry in self.entries.values()})) or self.folder.path
            raise ValueError(f"{files}: tensor {convert.some(missing)} is missing")
        for key in sorted(report["unexpected_keys"]):
            raise ValueError(f"{find(key)} has no place in the model that {CONFIG} describes")
        for name, entry in self.entries.items():
            if name.endswith(".weight"):
                _check_float(entry, entry.mapped.shape)

    def fill(self, model: nn.Module, verbose: bool) -> None:
        if "disk" in getattr(model, "hf_device_map", {}).values():
            raise ValueError("device_map puts layers on disk, expected devices only: packed layers are not offloaded")
        for name in convert.progress(list(self.layers), "Packing", verbose):
            layer: Any = model.get_submodule(name)
            layer._store(self.layers[name][1](layer.codes.device))


def _check_float(entry: Entry, shape: torch.Size) -> None:
    """A cast would turn codes without their scales into wrong numbers."""
    if entry.mapped.dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"{entry} has dtype {entry.mapped.dtype}, expected floats for a layer without scales")
    if entry.mapped.shape != shape:
        raise ValueError(f"{entry} has shape {list(entry.mapped.shape)}, expected {list(shape)} from {CONFIG}")


def _take_apart(model: nn.Module, name: str, projections: tuple[str, ...]) -> None:
    model.set_submodule(name, Experts(model.get_submodule(name), projections))


def _submodule(model: nn.Module, name: str | None) -> Any:
    try:
        return None if name is None else model.get_submodule(name)
    except AttributeError:
        return None
