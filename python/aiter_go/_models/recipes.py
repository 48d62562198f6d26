"""Reads what each maker's config says about the layers, and refuses by name what we cannot run."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from aiter_go._models.files import CONFIG, MODELOPT_CONFIG, Folder
from aiter_go._models.packed import Scheme

Settings = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    """What a config can tell layers apart by."""

    name: str  # in the checkpoint
    kind: str  # its class
    in_features: int


@dataclass(frozen=True)
class Recipe:
    layout: str
    scheme: Callable[[Layer], Scheme | None]  # None for a layer that the config leaves in floats
    source: str = CONFIG


def find(folder: Folder) -> Recipe | None:
    """None for a checkpoint that is not quantized."""
    text = folder.config.get("text_config")
    for holder in (folder.config, text if isinstance(text, dict) else {}):
        if (settings := holder.get("quantization_config")) is not None:
            return read(settings, str(folder.path / CONFIG))
    if (settings := folder.optional(MODELOPT_CONFIG)) is not None:
        return read(settings | {"quant_method": "modelopt"}, str(folder.path / MODELOPT_CONFIG))
    return None


def read(settings: Any, source: str) -> Recipe:
    try:
        method = settings.get("quant_method") or "modelopt" * ("quant_algo" in settings)
        method = "modelopt" if method.lower().startswith("modelopt") else method.lower()
        _expect({"quant_method": method}, "quant_method", *_READERS)
        return Recipe("gpt-oss" if method == "mxfp4" else method, _READERS[method](settings), source)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except (AttributeError, TypeError, LookupError, re.error) as error:
        raise ValueError(f"{source}: the quantization config is malformed ({type(error).__name__}: {error})") from None


def _expect(settings: Settings, key: str, *allowed: Any, within: str = "") -> Any:
    """An absent key counts as None."""
    value = settings.get(key)
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        choices = " or ".join(repr(choice) for choice in allowed if choice is not None) or "none"
        raise ValueError(f"{within}{key} is {value!r}, which aiter_go cannot run: expected {choices}")
    return value.lower() if isinstance(value, str) else value


def _patterns(settings: Settings, key: str, regex: bool = False) -> list[str]:
    patterns = settings.get(key) or []
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"{key} is {patterns!r}, expected a list of names")
    for pattern in patterns:
        if regex or pattern.startswith("re:"):
            re.compile(pattern.removeprefix("re:"))
    return patterns


def _glob(name: str, pattern: str) -> bool:
    return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else fnmatchcase(name, pattern)


def _quark(settings: Settings) -> Callable[[Layer], Scheme | None]:
    def scheme(entry: Settings, name: str = "") -> Scheme:
        if not re.search(r"[kvq]_proj$", name):  # whose outputs are the KV cache
            _expect(entry, "output_tensors", None)
        for part in ("weight", "input_tensors"):
            spec: Any = entry.get(part)
            if isinstance(spec, list):
                raise ValueError(f"{part} is a list of specs (a two-level format), which aiter_go cannot run")
            if spec is not None or part == "weight":
                for key, value in (("dtype", "fp4"), ("group_size", 32), ("scale_format", "e8m0")):
                    _expect(spec, key, value, within=f"{part}.")
                _expect(spec, "ch_axis", -1, 1, None, within=f"{part}.")
        if inputs := entry.get("input_tensors"):
            _expect(inputs, "is_dynamic", True, within="input_tensors.")
            _expect(inputs, "scale_calculation_mode", "even", None, within="input_tensors.")
        _expect(entry, "bias", None)
        return Scheme("mxfp4", inputs is not None)

    _expect(settings.get("export") or {}, "weight_format", "real_quantized", None, within="export.")
    excluded, default = _patterns(settings, "exclude"), scheme(settings["global_quant_config"])
    # Entries without weights describe the KV cache.
    by_name, by_kind = (
        {key: scheme(entry, key) for key, entry in (settings.get(table) or {}).items() if entry.get("weight")}
        for table in ("layer_quant_config", "layer_type_quant_config")
    )

    def choose(layer: Layer) -> Scheme | None:
        if any(_glob(layer.name, pattern) for pattern in excluded):
            return None
        named = (scheme for pattern, scheme in by_name.items() if fnmatchcase(layer.name, pattern))
        return next(named, by_kind.get(layer.kind, default))

    return choose


def _compressed_tensors(settings: Settings) -> Callable[[Layer], Scheme | None]:
    def scheme(group: Settings) -> Scheme:
        holder = group if group.get("format") or settings.get("format") == "mixed-precision" else settings
        format = _expect(holder, "format", "mxfp4-pack-quantized", "nvfp4-pack-quantized")[:5]
        found = Scheme(format, group.get("input_activations") is not None)
        for part in ("weights", "input_activations")[: 1 + found.activations]:
            for key, value in (("num_bits", 4), ("type", "float"), ("group_size", found.block)):
                _expect(group[part], key, value, within=f"{part}.")
            _expect(group[part], "symmetric", True, None, within=f"{part}.")
            _expect(group[part], "actorder", "weight", "static", False, None, within=f"{part}.")
        if found.activations:
            dynamic = True if format == "mxfp4" else "local"
            _expect(group["input_activations"], "dynamic", dynamic, within="input_activations.")
        _expect(group, "output_activations", None)
        return found

    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for use in transform["apply"]:
            _expect(use, "location", "weight_input", "weight_output", within="a run-time rotation's transform_config ")
    _expect(settings.get("sparsity_config") or {}, "format", "dense", None, within="sparsity_config.")
    ignored = _patterns(settings, "ignore")
    groups = [(scheme(group), _patterns(group, "targets")) for group in settings["config_groups"].values()]
    targets = {target: found for found, listed in groups for target in listed}
    regexes = sorted(target for target in targets if target.startswith("re:"))

    def choose(layer: Layer) -> Scheme | None:
        if any(_glob(layer.name, name) if name[:3] == "re:" else name in (layer.name, layer.kind) for name in ignored):
            return None
        matches = (layer.name, *(regex for regex in regexes if _glob(layer.name, regex)), layer.kind)
        return next((targets[match] for match in matches if match in targets), None)

    return choose


def _modelopt(settings: Settings) -> Callable[[Layer], Scheme | None]:
    def scheme(entry: Settings) -> Scheme:
        _expect(entry, "group_size", 16, None)
        return Scheme("nvfp4", _expect(entry, "quant_algo", "nvfp4", "w4a16_nvfp4") == "nvfp4")

    settings = settings.get("quantization", settings)
    excluded = _patterns(settings, "ignore") + _patterns(settings, "exclude_modules")
    mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    by_name = {name: scheme(entry) for name, entry in settings["quantized_layers"].items()} if mixed else {}
    default = None if mixed else scheme(settings)

    def choose(layer: Layer) -> Scheme | None:
        if any(fnmatchcase(layer.name, pattern) for pattern in excluded):
            return None
        return by_name.get(layer.name) or by_name.get(layer.name.rsplit(".", 2)[0], default)  # experts go as one

    return choose


def _awq(settings: Settings) -> Callable[[Layer], Scheme | None]:
    for key in ("version", "format"):
        _expect(settings, key, "gemm", None)
    _expect(settings, "bits", 4, None)
    _expect(settings, "zero_point", True, None)
    _expect(settings, "pack_method", "reorder", None)
    if str(settings.get("backend")).lower() == "llm-awq":
        _expect(settings, "backend", "autoawq")
    kept, group_size = _patterns(settings, "modules_to_not_convert"), settings.get("group_size", 128)
    fixed = None if group_size == -1 else Scheme("awq", group_size=group_size)

    def choose(layer: Layer) -> Scheme | None:
        return None if any(part in layer.name for part in kept) else fixed or Scheme("awq", False, layer.in_features)

    return choose


def _gpt_oss(settings: Settings) -> Callable[[Layer], Scheme | None]:
    kept = _patterns(settings, "modules_to_not_convert", regex=True)

    def choose(layer: Layer) -> Scheme | None:
        experts = layer.name.rsplit(".", 2)[0]
        return None if any(re.match(name, experts) or experts.endswith(name) for name in kept) else Scheme("mxfp4")

    return choose


_READERS = {
    "quark": _quark,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "mxfp4": _gpt_oss,
}
