"""Fills a transformers model with packed layers, without ever holding their floats all at once."""

import dataclasses
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._checkpoints.files import CONFIG, Entry, Folder
from aiter_go._checkpoints.makers import Recipe
from aiter_go._checkpoints.tensors import Contents
from aiter_go._formats import FLOATS, Packed, Scheme
from aiter_go._integrations.transformers import experts, sizes
from aiter_go._integrations.transformers.names import Names
from aiter_go._integrations.transformers.placing import Placing
from aiter_go._messages import progress, some
from aiter_go._nn import mixtures
from aiter_go._nn.embedding import QuantizedEmbedding
from aiter_go._nn.experts import Experts
from aiter_go._nn.linear import QuantizedLinear, is_conv1d, is_plain_linear
from aiter_go._quantize import nearest
from aiter_go._quantize.calibrated import NEAREST, Calibration
from aiter_go._quantize.plan import Plan


class Loader:
    """Takes the packed layers' tensors for itself, and leaves the rest in `state_dict` for transformers to load.

    A quantized checkpoint has a `recipe`. For a float one, `choose` makes the plan. Call `prepare` on the model while
    it is on the meta device, then `check` and `fill` once transformers has loaded the rest.
    """

    def __init__(
        self,
        folder: Folder,
        recipe: Recipe | None,
        choose: Callable[[nn.Module], Plan] | None,
        activations: bool | None,
        dtype: torch.dtype,
        verbose: bool,
        calibration: Calibration = NEAREST,
    ) -> None:
        self.calibration = calibration
        self.folder, self.recipe, self.choose = folder, recipe, choose
        self.activations, self.dtype, self.verbose = activations, dtype, verbose
        self.started = False
        self.resize = False  # whether floats of the wrong shape are made anew, as for a head with other labels
        self.resized: set[str] = set()
        self.plan: Plan | None = None
        self.state_dict: dict[str, Any] = {}  # tensors, and weights that are decoded when transformers indexes them
        self.entries: dict[str, Entry] = {}
        self.unused: list[str] = []  # quantized layers that the model does not have
        self.summary: str | None = None
        self.layers: dict[str, tuple[Scheme, Callable[[torch.device], Packed]]] = {}

    def prepare(self, model: nn.Module) -> None:
        """Puts empty packed layers into `model`."""
        self.started, self.model, self.names = True, model, Names(model)
        sizes.check_experts(model, self.folder)
        self.widened = _widen(model, self.dtype)
        self.plan = self.choose(model) if self.choose else None
        if self.recipe is not None:  # each may download the weights, so they come after the checks of `choose`
            self._take_packed(self.recipe)
        elif self.plan is not None:
            self.calibration.check(self.plan)
            self.entries = self.folder.entries()
            if self.calibration.method == "nearest":
                self._take_floats(self.plan)
        for name, (scheme, _) in self.layers.items():
            if isinstance(module := model.get_submodule(name), nn.Embedding):
                QuantizedEmbedding.convert(module, scheme)
            else:
                model.set_submodule(name, QuantizedLinear._in_place_of(module, scheme))
        self._take_back = experts.lend_stand_ins(model)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.state_dict.update({name: entry.mapped for name, entry in self.entries.items()})
        sizes.check(model, self.state_dict, self.folder)
        if self.resize:
            self.drop_misfits()

    def drop_misfits(self) -> None:
        """With a quantizer, some versions of transformers would load them as they are."""
        for key, entry in self.entries.items():
            name = self.names.parameter(key)
            if name in self.shapes and self.names.is_plain(key) and self.shapes[name] != entry.mapped.shape:
                del self.state_dict[key]
                self.resized.add(name)

    def _take_packed(self, recipe: Recipe) -> None:
        contents = Contents(self.folder, recipe, self.activations)
        placing = Placing(self.model, self.names, contents, self.dtype)
        self.entries = {placing.key(name): entry for name, entry in contents.entries.items()}
        self.layers = {name: (layer.scheme, layer.read) for name, layer in placing.packed.items()}
        self.state_dict.update({placing.key(name): weight for name, weight in placing.decoded.items()})
        self.unused, self.summary = placing.unused, placing.summary()

    def _take_floats(self, plan: Plan) -> None:
        """Takes the weights that the checkpoint holds just as their layers do."""
        taken = experts.take_floats(self.model, self.names, self.entries, plan.mixtures)
        for key in [key for key in self.entries if key.endswith(".weight")]:
            name = key.removesuffix(".weight")
            target = self.names.module(name)
            if target in plan.tied_heads:  # transformers must first give the embedding its weight
                continue
            if target and plan.layers.get(target) == [target] and not self.names.is_converted(name):
                taken[target] = self.entries.pop(key)
        for name, entry in taken.items():
            _check_float(entry, self.model.get_parameter(f"{name}.weight").shape)
        transposed = {name for name in taken if is_conv1d(self.model.get_submodule(name))}

        def weight(name: str) -> Tensor:
            stored = self.folder.read(taken[name]).to(self.dtype)
            return stored.T if name in transposed else stored

        def read(name: str, device: torch.device) -> Packed:
            return Packed.nearest(weight(name).to(device), plan.scheme, largest[name])

        largest = nearest.measure(taken, weight)
        self.layers = {name: (plan.scheme, partial(read, name)) for name in taken}

    def check(self, model: nn.Module, report: dict[str, Any], resize: bool = False, quiet: bool = False) -> None:
        """transformers only warns of these, and makes up what it lacks. With `resize`, it may for a wrong shape.

        `quiet` leaves it to transformers to mention unused floats.
        """

        def find(key: str) -> object:
            found = (entry for name, entry in self.entries.items() if key.endswith(name) or name.endswith(key))
            return self.entries.get(key) or next(found, f"{self.folder.path}: tensor {key}")

        # With a quantizer, some versions of transformers take a tensor of any shape.
        wanted, got = self.shapes, model.state_dict()
        shapes = [(key, got[key].shape, wanted[key]) for key in got.keys() & wanted.keys()]
        shapes += [] if resize else report["mismatched_keys"]
        for key, shape, expected in sorted(row for row in shapes if row[1] != row[2]):
            raise ValueError(f"{find(key)} has shape {list(shape)}, expected {list(expected)} from {CONFIG}")
        if missing := sorted(set(report["missing_keys"]) - self.resized):
            files = some(sorted({str(entry.file) for entry in self.entries.values()})) or self.folder.path
            raise ValueError(f"{files}: tensor {some(missing)} is missing")
        unused = [*self.unused, *(() if quiet else report["unexpected_keys"])]
        for name, entry in self.entries.items():
            if name.endswith(".weight") or (entry.mapped.dim() == 3 and entry.mapped.itemsize == 1):
                if name in wanted or self.names.is_used(name):
                    _check_float(entry, entry.mapped.shape)
                elif (
                    not quiet
                ):  # transformers keeps quiet about those that it knows of, such as multi-token prediction's
                    unused.append(name)
        if unused:
            what = f"{self.folder.path}: tensor {some(sorted(set(unused)))}"
            warnings.warn(f"{what} is dropped, as {type(model).__name__} does not use it", stacklevel=3)

    def fill(self, model: nn.Module) -> None:
        if "disk" in getattr(model, "hf_device_map", {}).values():
            raise ValueError("device_map puts layers on disk, expected devices only: packed layers are not offloaded")
        self._take_back()
        # Stacking copies a layer of experts, so each is stacked before the next is read.
        names = sorted(self.layers)
        last = {name.rsplit(".", 2)[0]: name for name in names}
        completes = {last[mixture]: mixture for mixture in mixtures.names_of(model, Experts) if mixture in last}
        devices = {name: _vacate(model.get_submodule(name)) for name in names}
        for name in progress(names, "Packing", self.verbose):
            layer: Any = model.get_submodule(name)
            packed = self.layers[name][1](devices[name])
            if name in self.widened:
                packed = Packed(packed.scheme, packed.scheme.spec.widened(packed.tensors))
            layer._store(packed)
            if name in completes:
                mixtures.stack(model, completes[name])
        if self.verbose and self.summary:
            print(self.summary, file=sys.stderr)
        if self.plan is not None:
            rest = {name: aliases for name, aliases in self.plan.layers.items() if name not in self.layers}
            notes = self.calibration.apply(model, dataclasses.replace(self.plan, layers=rest), self.verbose)
            if self.calibration.device is not None:
                model.to(self.calibration.device)
            if self.verbose:
                print(self.plan.summary(model), *notes, sep="\n", file=sys.stderr)


def _vacate(layer: Any) -> torch.device:
    """Frees the blank tensors that transformers has placed: one by one, they would leave holes that no stack fits."""
    device = layer.codes.device
    layer._buffers.update(dict.fromkeys(layer._tensors()))
    return device


def _widen(model: Any, dtype: torch.dtype) -> set[str]:
    """Casts the linear layers that transformers will load in fp32, and names them."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    layers = {name: module for name, module in model.named_modules() if patterns and is_plain_linear(module)}
    widened = {name for name in layers if any(re.search(pattern, f"{name}.weight") for pattern in patterns)}
    for name in widened:
        layers[name].float()
    return widened


def _check_float(entry: Entry, shape: torch.Size) -> None:
    """A cast would turn codes without their scales into wrong numbers."""
    if entry.mapped.dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"{entry} has dtype {entry.mapped.dtype}, expected floats for a layer without scales")
    if entry.mapped.shape != shape:
        raise ValueError(f"{entry} has shape {list(entry.mapped.shape)}, expected {list(shape)} from {CONFIG}")
