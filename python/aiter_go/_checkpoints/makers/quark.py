"""AMD Quark."""

import re
from fnmatch import fnmatchcase

from aiter_go._checkpoints.makers.base import (
    Layer,
    Maker,
    Recipe,
    Settings,
    expect,
    fp8_blocks,
    listed,
    matches,
    require_4_bits,
)
from aiter_go._formats import Scheme

_FP8 = ("fp8_e4m3", "fp8_e5m2")


class Quark(Maker):
    name = quant_method = "quark"
    formats = ("mxfp4",)
    suffixes = {"codes": "weight", "scales": "weight_scale"}

    def read_config(self, settings: Settings) -> Recipe:
        expect(settings.get("export") or {}, "weight_format", "real_quantized", None, within="export.")
        excluded = listed(settings, "exclude")
        # Entries without weights describe the KV cache.
        named, kinds = (
            {key: entry for key, entry in (settings.get(table) or {}).items() if entry.get("weight")}
            for table in ("layer_quant_config", "layer_type_quant_config")
        )
        default = _scheme(settings["global_quant_config"])
        by_name, by_kind = (
            {key: scheme for key, entry in table.items() if (scheme := _scheme(entry, key))} for table in (named, kinds)
        )
        distinct = {default, *by_name.values(), *by_kind.values()} - {None}
        require_4_bits(distinct)

        def schemes(layer: Layer, _: str) -> Scheme | None:
            if len(distinct) == 1:
                return next(iter(distinct))
            found = (scheme for pattern, scheme in by_name.items() if fnmatchcase(layer.name, pattern))
            return by_name.get(layer.name) or next(found, by_kind.get(layer.kind, default))

        weights = [entry["weight"] for entry in (settings["global_quant_config"], *named.values(), *kinds.values())]
        sizes = (spec.get("block_size") or (spec.get("group_size") and (1, spec["group_size"])) for spec in weights)
        return Recipe(
            self, schemes, lambda layer: any(matches(layer.name, each) for each in excluded), fp8_blocks(*sizes)
        )

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        scheme = self.only_scheme(layers)
        weight = {
            "dtype": "fp4",
            "qscheme": "per_group",
            "group_size": 32,
            "ch_axis": -1,
            "is_dynamic": False,
            "scale_format": "e8m0",
            "scale_calculation_mode": "even",
            "round_method": "half_even",
            "scale_type": "float",
            "symmetric": None,
            "observer_cls": "PerBlockMXObserver",
        }
        inputs = weight | {"is_dynamic": True} if scheme.activations else None
        unused = dict.fromkeys(("output_tensors", "bias", "target_device"))
        return {
            "quant_method": "quark",
            "global_quant_config": {"weight": weight, "input_tensors": inputs, **unused},
            "layer_quant_config": {},
            "layer_type_quant_config": {},
            "exclude": floats,
            "algo_config": None,
            "export": {"weight_format": "real_quantized", "pack_method": "reorder", "kv_cache_group": []},
        }


def _scheme(entry: Settings, name: str = "") -> Scheme | None:
    """None for FP8 weights."""
    if not re.search(r"[kvq]_proj$", name):  # whose outputs are the KV cache
        expect(entry, "output_tensors", None)
    expect(entry, "bias", None)
    formats = {}
    for part in ("weight", "input_tensors")[: 1 + (entry.get("input_tensors") is not None)]:
        if isinstance(spec := entry[part], list):
            raise ValueError(f"{part} is a list of specs (a two-level format), which aiter_go cannot run")
        formats[part] = expect(spec, "dtype", "fp4", *_FP8, within=f"{part}.")
        if formats[part] == "fp4":
            expect(spec, "group_size", 32, within=f"{part}.")
            expect(spec, "scale_format", "e8m0", within=f"{part}.")
            expect(spec, "ch_axis", -1, 1, None, within=f"{part}.")
    if formats["weight"] != "fp4":
        if entry["weight"].get("qscheme") == "per_channel":
            expect(entry["weight"], "ch_axis", 0, -2, within="weight.")
        return None
    if activations := formats.get("input_tensors") == "fp4":
        expect(entry["input_tensors"], "is_dynamic", True, within="input_tensors.")
        expect(entry["input_tensors"], "scale_calculation_mode", "even", None, within="input_tensors.")
    return Scheme("mxfp4", activations)
