"""AutoAWQ, in its GEMM layout."""

import torch

from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings, expect, int4_scheme, listed
from aiter_go._formats import Packed, Scheme, Tensors
from aiter_go._formats.base import cast_if_exact


class AutoAWQ(Maker):
    name = quant_method = "awq"
    formats = ("awq",)
    suffixes = {"codes": "qweight", "scales": "scales", "zeros": "qzeros"}
    dtype = torch.float16
    extras = ("activation_scales",)

    def read_config(self, settings: Settings) -> Recipe:
        for key in ("version", "format"):
            expect(settings, key, "gemm", None)
        expect(settings, "bits", 4, None)
        expect(settings, "zero_point", True, None)
        expect(settings, "pack_method", "reorder", None)
        if str(settings.get("backend")).lower() == "llm-awq":
            expect(settings, "backend", "autoawq")
        kept, scheme = listed(settings, "modules_to_not_convert"), int4_scheme(settings.get("group_size", 128))
        return Recipe(self, lambda layer, _: scheme(layer), lambda layer: any(part in layer.name for part in kept))

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        head = {"lm_head": True} if any(layer.is_head for layer in layers) else {}
        fixed = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "gemm"}
        return fixed | {"group_size": self.only_group_size(layers), "modules_to_not_convert": floats} | head

    def from_packed(self, packed: Packed) -> Tensors:
        return super().from_packed(packed) | {"scales": cast_if_exact(packed.tensors["scales"], torch.float16)}
