"""What a maker of checkpoints must know, and what helps to read its config."""

import dataclasses
import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from aiter_go._checkpoints.files import CONFIG, Entry
from aiter_go._formats import FORMATS, Packed, Scheme, Shapes, Tensors

Settings = dict[str, Any]  # a `quantization_config`
MAX_MATCH_SECONDS, MAX_REPEATS = 1, 10_000


@dataclass(frozen=True)
class Layer:
    """What a config can tell layers apart by."""

    name: str  # in the checkpoint
    kind: str  # its class
    in_features: int
    is_head: bool = False  # the output layer, which vLLM does not count as linear


Block = tuple[int, int]  # the rows and columns of FP8 weights that share a scale


class Maker(ABC):
    """Reads and writes the config and the tensors of one tool's checkpoints."""

    name: str  # as `layout=` takes it
    quant_method: str
    formats: tuple[str, ...]  # that it can write
    suffixes: dict[str, str]  # what it calls the tensor of each role
    config_file: str | None = None  # a file of its own, which may stand in for the `quantization_config`
    config_keys: tuple[str, ...] = ()  # settings that it keeps at the top of the model's config
    dtype = torch.bfloat16  # of activations, where the model's config names none
    extras: tuple[str, ...] = ()  # what else it can write: INPUT_STEPS, "activation_scales", "embeddings"

    def claims(self, settings: Settings) -> bool:
        return (settings.get("quant_method") or "").lower() == self.quant_method

    @abstractmethod
    def read_config(self, settings: Settings) -> "Recipe":
        """Refuses by name what we cannot run."""

    @abstractmethod
    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        """For a checkpoint with those packed layers, and those left in floats."""

    def extra_files(self, settings: Settings) -> dict[str, Settings]:
        """JSON files that go beside a config with those settings."""
        return {}

    def refusal(self, model_type: str, layers: dict[str, Scheme]) -> str | None:
        """Why it cannot hold those layers, though it can write their formats."""
        return None

    def fitted(self, layers: Iterable[Packed]) -> "Maker":
        """The variant that writes a model, given those of its layers that have zero points or steps on the input."""
        return self

    def format_of(self, found: Tensors) -> str:
        """The format of a layer that has those stored tensors, which nobody has checked yet."""
        return self.formats[0]

    def sizes(self, format: str, found: Tensors) -> tuple[int, int]:
        """The layer's n and k, by the shapes of its codes and scales, which are matrices."""
        return FORMATS[format].sizes(found["codes"], found["scales"])[:2]

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        """Of the stored tensors of a layer with weights [n, k]. Those `found` tell which optional ones it has."""
        return plain_shapes(scheme, n, k)

    def to_packed(self, stored: Tensors, scheme: Scheme, n: int, k: int) -> Packed:
        """From tensors of `shapes`."""
        return Packed(scheme, stored)

    def from_packed(self, packed: Packed) -> Tensors:
        """Undoes `to_packed`."""
        return {role: tensor for role, tensor in packed.tensors.items() if role in self.suffixes}

    def split(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Gives each layer entries of its own, where the maker stacks several."""
        return entries

    def join(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undoes `split`."""
        return tensors

    def only_scheme(self, layers: dict[Layer, Scheme]) -> Scheme:
        first, *others = schemes = dict.fromkeys(layers.values())
        if others:
            found = " and ".join(map(str, schemes))
            raise ValueError(f"layout {self.name!r} holds one scheme, and the model has {found}")
        return first

    def only_group_size(self, layers: dict[Layer, Scheme]) -> int:
        """Undoes `int4_scheme`."""
        whole_rows = all(scheme.block == layer.in_features for layer, scheme in layers.items())
        return -1 if whole_rows and len(set(layers.values())) > 1 else self.only_scheme(layers).block


@dataclass(frozen=True)
class Recipe:
    """What a checkpoint's config says about its layers.

    Which of them are packed, and in what format, is for the tensors to say: patterns are often wrong, or are written
    for other names than those in the files. The config adds the group size, and whether a layer is W4A4.
    """

    maker: Maker
    schemes: Callable[[Layer, str], Scheme | None]  # for a layer that is stored in that format
    excludes: Callable[[Layer], bool]  # whether a loader that goes by the config takes the layer for floats
    blocks: tuple[Block, ...] = ()
    source: str = CONFIG

    def scheme(self, layer: Layer, format: str) -> Scheme:
        scheme = self.schemes(layer, format) or Scheme(format)
        return dataclasses.replace(scheme, activations=False) if layer.kind == "Embedding" else scheme


def plain_shapes(scheme: Scheme, n: int, k: int) -> Shapes:
    """For a maker that stores a layer as `Packed` holds it."""
    return scheme.shapes(n, k) | ({"input_scale": ((), (torch.float32,))} if scheme.needs_input_scale else {})


def expect(settings: Settings, key: str, *allowed: Any, within: str = "") -> Any:
    """An absent key counts as None."""
    value = settings.get(key)
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        choices = " or ".join(repr(choice) for choice in allowed if choice is not None) or "none"
        raise ValueError(f"{within}{key} is {value!r}, which aiter_go cannot run: expected {choices}")
    return value.lower() if isinstance(value, str) else value


def int4_scheme(group_size: Any) -> Callable[[Layer], Scheme]:
    """A size of -1 gives each output one group."""
    fixed = None if group_size == -1 else Scheme("awq", group_size=group_size)
    return lambda layer: fixed or Scheme("awq", False, layer.in_features)


def fp8_blocks(*sizes: Any) -> tuple[Block, ...]:
    """The blocks among a config's values, which may be None."""
    for size in filter(None, sizes):
        if len(size) != 2 or not all(type(side) is int and side > 0 for side in size):
            raise ValueError(f"a block of FP8 weights is {size!r}, expected two positive ints")
    return tuple(dict.fromkeys((size[0], size[1]) for size in sizes if size))


def require_4_bits(schemes: Collection[object]) -> None:
    if not schemes:
        raise ValueError("no layer has 4-bit weights, expected some: FP8 is read only beside them")


def listed(settings: Settings, key: str, regex: bool = False) -> list[str]:
    patterns = settings.get(key) or []
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"{key} is {patterns!r}, expected a list of names")
    for pattern in patterns:
        if regex or pattern.startswith("re:"):
            _compiled(pattern.removeprefix("re:"))
    return patterns


def matches(name: str, pattern: str) -> bool:
    """`pattern` is a glob, or after "re:" a regular expression for the start of the name."""
    if not pattern.startswith("re:"):
        return fnmatchcase(name, pattern)
    try:
        return bool(_compiled(pattern[3:]).match(name, timeout=MAX_MATCH_SECONDS))
    except TimeoutError:
        problem = f"takes over {MAX_MATCH_SECONDS} s to match {name}"
        raise ValueError(f"the quantization config's pattern {pattern!r} {problem}, expected a simpler one") from None


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    import regex  # unlike `re`, it can give up on a match

    re.compile(pattern)  # the makers' dialect
    if math.prod(max(int(count), 1) for count in re.findall(r"\{(\d+)", pattern)) > MAX_REPEATS:  # `regex` unrolls them
        raise ValueError(f"the pattern {pattern!r} counts to over {MAX_REPEATS}, expected one for a layer's name")
    return regex.compile(pattern)
