"""AMD Quark."""

import re
from fnmatch import fnmatchcase
from typing import Any

from aiter_go._checkpoints.makers.base import Chooser, Layer, Maker, Settings, expect, listed, matches
from aiter_go._formats import Scheme


class Quark(Maker):
    name = quant_method = "quark"
    formats = ("mxfp4",)
    suffixes = {"codes": "weight", "scales": "weight_scale"}

    def read_config(self, settings: Settings) -> Chooser:
        def scheme(entry: Settings, name: str = "") -> Scheme:
            if not re.search(r"[kvq]_proj$", name):  # whose outputs are the KV cache
                expect(entry, "output_tensors", None)
            for part in ("weight", "input_tensors"):
                spec: Any = entry.get(part)
                if isinstance(spec, list):
                    raise ValueError(f"{part} is a list of specs (a two-level format), which aiter_go cannot run")
                if spec is not None or part == "weight":
                    for key, value in (("dtype", "fp4"), ("group_size", 32), ("scale_format", "e8m0")):
                        expect(spec, key, value, within=f"{part}.")
                    expect(spec, "ch_axis", -1, 1, None, within=f"{part}.")
            if inputs := entry.get("input_tensors"):
                expect(inputs, "is_dynamic", True, within="input_tensors.")
                expect(inputs, "scale_calculation_mode", "even", None, within="input_tensors.")
            expect(entry, "bias", None)
            return Scheme("mxfp4", inputs is not None)

        expect(settings.get("export") or {}, "weight_format", "real_quantized", None, within="export.")
        excluded, default = listed(settings, "exclude"), scheme(settings["global_quant_config"])
        # Entries without weights describe the KV cache.
        by_name, by_kind = (
            {key: scheme(entry, key) for key, entry in (settings.get(table) or {}).items() if entry.get("weight")}
            for table in ("layer_quant_config", "layer_type_quant_config")
        )

        def choose(layer: Layer) -> Scheme | None:
            if any(matches(layer.name, pattern) for pattern in excluded):
                return None
            named = (scheme for pattern, scheme in by_name.items() if fnmatchcase(layer.name, pattern))
            return next(named, by_kind.get(layer.kind, default))

        return choose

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
