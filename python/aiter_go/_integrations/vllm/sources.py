"""A checkpoint's layers in 4 bits, by their names on disk. Each is read, or quantized, when a rank asks for it."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import Entry, Folder
from aiter_go._checkpoints.tensors import Contents
from aiter_go._formats import KernelLayout, Packed, Scheme
from aiter_go._integrations.vllm.options import QUANTIZING
from aiter_go._nn.float_experts import PROJECTIONS

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")
_ACTIVATION_SCALES = re.compile(r"(.*\.)(act|gelu_impl)\.scales")


@dataclass(frozen=True)
class Source:
    """One layer, with weights [n, k]."""

    name: str
    scheme: Scheme
    n: int
    k: int
    read: Callable[[torch.device], Packed]
    bias: Entry | None = None  # of an expert's layer; vLLM loads the others

    @property
    def has_one_group(self) -> bool:
        """Whether a row has one scale, which then holds for any part of it."""
        return self.scheme.spec.block is None and self.scheme.block == self.k

    def check_cut(self, columns: range) -> None:
        if len(columns) < self.k and len(columns) % self.scheme.block and not self.has_one_group:
            raise ValueError(
                f"tensor parallelism gives each rank {len(columns)} of the {self.k} inputs of {self.name}, which cuts "
                f"a block of {self.scheme.block} weights that share a scale: use another --tensor-parallel-size"
            )

    def cut(self, packed: Packed, rows: range, columns: range) -> Packed:
        try:
            part = packed.window(rows, columns)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot run with tensor parallelism: {error}") from None
        scheme = dataclasses.replace(self.scheme, group_size=len(columns)) if self.has_one_group else self.scheme
        return Packed(scheme, part.tensors)

    def decode(self, dtype: torch.dtype) -> Tensor:
        layout = KernelLayout(self.scheme, self.n, self.k)
        return layout.decode(layout.arrange(self.read(torch.device("cpu")), torch.float32), dtype)


@dataclass
class Checkpoint:
    layers: dict[str, Source]
    mixtures: dict[str, dict[int, dict[str, Source]]]  # each expert's layers, by the last parts of their names
    stored: dict[str, Entry]  # every tensor
    rest: set[str]  # the names of those that are vLLM's to load
    fp8: set[str] = field(default_factory=set)  # layers and mixtures
    has_kv_scales: bool = False
    originals: dict[str, list[str]] = field(default_factory=dict)  # the float tensors of each layer and mixture

    def floats(self, name: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """A layer or a mixture as a float checkpoint would hold it."""
        if name in self.originals:
            yield from ((key, self.stored[key].mapped) for key in self.originals[name])
        elif name in self.layers:
            yield f"{name}.weight", self.layers[name].decode(dtype)
        else:
            for source in (source for expert in self.mixtures[name].values() for source in expert.values()):
                yield f"{source.name}.weight", source.decode(dtype)
                if source.bias is not None:
                    yield f"{source.name}.bias", source.bias.mapped


def read(folder: Folder, options: dict[str, Any], dtype: torch.dtype) -> Checkpoint:
    """`options` say how to quantize a float checkpoint."""
    recipe = makers.find(folder)
    if recipe is None:
        return _quantized(folder, dtype, **QUANTIZING | options)
    if options:
        raise ValueError(f"{folder.name} is quantized already: expected no {', '.join(options)} in --additional-config")
    return _packed(Contents(folder, recipe, activations=False))


def _packed(contents: Contents) -> Checkpoint:
    kv_scales = contents.take_kv_cache()
    stored = {entry.name: entry for entry in (*contents.entries.values(), *kv_scales)}
    taken = {name: contents.take(name) for name in contents.packed}
    contents.finish()
    layers = {name: Source(name, layer.scheme, *layer.shape, layer.read) for name, layer in taken.items()}
    _fold_activation_scales(layers, contents.entries)
    mixtures = _take_mixtures(layers, contents.entries)
    fp8 = {match[1] if (match := _EXPERT.fullmatch(name)) else name for name in contents.fp8}
    rest = {entry.name for entry in (*contents.entries.values(), *kv_scales)}
    return Checkpoint(layers, mixtures, stored, rest, fp8, bool(kv_scales))


def _fold_activation_scales(layers: dict[str, Source], entries: dict[str, Entry]) -> None:
    """AutoAWQ divides some activation functions' results by scales, which vLLM's models have no place for."""
    for key, match in [(key, match) for key in entries if (match := _ACTIVATION_SCALES.fullmatch(key))]:
        entry = entries.pop(key)
        readers = [each for name, each in layers.items() if name.startswith(match[1]) and each.k == len(entry.mapped)]
        if len(readers) != 1:
            raise ValueError(f"{entry} means AWQ's activation scales, but no one packed layer has that many inputs")

        def read(device: torch.device, source: Source = readers[0], scales: Tensor = entry.mapped) -> Packed:
            packed = source.read(device)
            return Packed(packed.scheme, packed.tensors | {"input_factors": scales.to(device).float().reciprocal()})

        layers[readers[0].name] = dataclasses.replace(readers[0], read=read)


def _take_mixtures(layers: dict[str, Source], entries: dict[str, Entry]) -> dict[str, dict[int, dict[str, Source]]]:
    mixtures: dict[str, dict[int, dict[str, Source]]] = defaultdict(lambda: defaultdict(dict))
    leaves = {leaf for projections in PROJECTIONS for leaf in projections}
    for name in list(layers):
        if (match := _EXPERT.fullmatch(name)) and match[3] in leaves:
            source = dataclasses.replace(layers.pop(name), bias=entries.pop(f"{name}.bias", None))
            mixtures[match[1]][int(match[2])][match[3]] = source
    return {name: dict(experts) for name, experts in mixtures.items()}


def _quantized(folder: Folder, dtype: torch.dtype, **options: Any) -> Checkpoint:
    """The same layers, with the same bits, as `from_pretrained(folder, format)` gives."""
    from aiter_go._integrations.transformers.architecture import architecture
    from aiter_go._integrations.transformers.loader import Loader
    from aiter_go._quantize.plan import choose

    model_class, config = architecture(folder, {})
    loader = Loader(folder, None, lambda model: choose(model, activations=False, **options), False, dtype, False)
    with torch.device("meta"):
        model = model_class(config).to(dtype)
    with torch.device("cpu"):
        loader.prepare(model)
    if loader.plan and loader.plan.tied_heads:
        raise ValueError(
            f"{folder.name} ties its output layer to its embedding, so head cannot pack it as it loads: "
            "serve what `python -m aiter_go quantize --head` writes"
        )
    sizes = {
        name: (layer.out_features, layer.in_features) for name, layer in model.named_modules() if name in loader.layers
    }
    modules = {name: Source(name, scheme, *sizes[name], read) for name, (scheme, read) in loader.layers.items()}
    mixtures = _take_mixtures(modules, loader.entries)

    stored, rest = folder.entries(), {entry.name for entry in loader.entries.values()}
    checkpoint = Checkpoint({}, {}, stored, rest)
    for key in [key for key in stored if key not in rest]:
        name = re.sub(r"(?<=\.experts)\..*|\.weight$", "", key)
        checkpoint.originals.setdefault(name, []).append(key)
        if (module := loader.names.module(name) or name) in mixtures:
            checkpoint.mixtures[name] = mixtures[module]
        else:
            checkpoint.layers[name] = modules[module]
    return checkpoint
