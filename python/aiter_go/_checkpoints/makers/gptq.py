"""GPTQ's int4, as GPTQModel and AutoGPTQ write it.

Codes are [K / 8, N], zero points [groups, N / 8], and `g_idx` has the group of each input.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from aiter_go._checkpoints import int4
from aiter_go._checkpoints.files import GPTQ_CONFIG
from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings, expect, int4_scheme, matches
from aiter_go._formats import FLOATS, Packed, Scheme, Shapes, Tensors
from aiter_go._formats.base import cast_if_exact, ceil_div


@dataclass(frozen=True)
class GPTQ(Maker):
    # Version 1 subtracts 1 from the zero points, a whole word at once, so that a zero point of 0 borrows from the next.
    # Loaders disagree on those, so we write it for symmetric weights only.
    version: int = 1
    act_order: bool = False  # of the model to write

    name = quant_method = "gptq"
    formats = ("awq",)
    suffixes = {"codes": "qweight", "scales": "scales", "zeros": "qzeros", "groups": "g_idx"}
    config_file = GPTQ_CONFIG
    dtype = torch.float16
    extras = ("input_order",)

    def read_config(self, settings: Settings) -> Recipe:
        formats = {expect(settings, key, "gptq", "gptq_v2", None) for key in ("checkpoint_format", "format")} - {None}
        if len(formats) > 1:
            raise ValueError("checkpoint_format and format differ, expected one version of the zero points")
        expect(settings, "bits", 4)
        expect(settings, "pack_dtype", "int32", None)
        expect(settings, "is_marlin_format", False, None)
        expect(settings, "rotation", None)
        default, rules = int4_scheme(settings.get("group_size", -1)), settings.get("dynamic") or {}
        skipped = [f"re:{pattern[2:]}" for pattern in rules if pattern.startswith("-:")]
        changes = {f"re:{key.removeprefix('+:')}": rule for key, rule in rules.items() if not key.startswith("-:")}
        for pattern, rule in changes.items():
            re.compile(pattern[3:])
            expect(rule, "bits", 4, None, within=f"dynamic[{pattern[3:]!r}].")
        resized = any("group_size" in rule for rule in changes.values())
        by_pattern = {
            pattern: int4_scheme(rule["group_size"]) if "group_size" in rule else default
            for pattern, rule in changes.items()
            if resized
        }

        def schemes(layer: Layer, _: str) -> Scheme:
            return next((each for pattern, each in by_pattern.items() if matches(layer.name, pattern)), default)(layer)

        maker = GPTQ(2 if "gptq_v2" in formats else 1)
        return Recipe(maker, schemes, lambda layer: any(matches(layer.name, pattern) for pattern in skipped))

    def fitted(self, layers: Iterable[Packed]) -> Maker:
        kinds = {(int4.is_symmetric(layer.tensors["zeros"]), "input_order" in layer.tensors) for layer in layers}
        return GPTQ(1 if all(symmetric for symmetric, _ in kinds) else 2, any(reordered for _, reordered in kinds))

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if self.version == 1 else "gptq_v2",
            "bits": 4,
            "group_size": self.only_group_size(layers),
            "sym": self.version == 1,
            "desc_act": self.act_order,
            "lm_head": any(layer.is_head for layer in layers),
            "dynamic": {f"-:{re.escape(name)}$": {} for name in floats},
        }

    def extra_files(self, settings: Settings) -> dict[str, Settings]:
        return {GPTQ_CONFIG: settings}

    def sizes(self, format: str, found: Tensors) -> tuple[int, int]:
        return found["codes"].shape[1], found["groups"].numel() if "groups" in found else 8 * len(found["codes"])

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        shapes = scheme.shapes(n, k)
        shapes |= {"codes": ((ceil_div(k, 8), n), (torch.int32,)), "scales": (shapes["scales"][0], FLOATS)}
        return shapes | ({"groups": ((k,), (torch.int32, torch.int64))} if "groups" in found else {})

    def to_packed(self, stored: Tensors, scheme: Scheme, n: int, k: int) -> Packed:
        tensors = {
            "codes": int4.codes_to_awq(stored["codes"], k),
            "scales": int4.half_scales(stored["scales"]),
            "zeros": int4.zeros_to_awq(stored["zeros"] + int4.ONES * (self.version == 1)),
        }
        if "groups" in stored:
            tensors |= int4.sort_groups(tensors["codes"], stored["groups"], scheme.block)
        return Packed(scheme, tensors)

    def from_packed(self, packed: Packed) -> Tensors:
        codes, order = packed.tensors["codes"], packed.tensors.get("input_order")
        return {
            "codes": int4.codes_from_awq(int4.unsorted(codes, order)),
            "scales": cast_if_exact(packed.tensors["scales"], torch.float16),
            "zeros": int4.zeros_from_awq(packed.tensors["zeros"]) - int4.ONES * (self.version == 1),
            "groups": int4.input_groups(order, len(codes), packed.scheme.block),
        }
