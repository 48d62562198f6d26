"""AutoAWQ, in its GEMM layout."""

import torch

from aiter_go._checkpoints.makers.base import Chooser, Layer, Maker, Settings, expect, listed
from aiter_go._formats import Packed, Scheme, Tensors
from aiter_go._formats.base import cast_if_exact


class AutoAWQ(Maker):
    name = quant_method = "awq"
    formats = ("awq",)
    suffixes = {"codes": "qweight", "scales": "scales", "zeros": "qzeros"}
    dtype = torch.float16

    def read_config(self, settings: Settings) -> Chooser:
        for key in ("version", "format"):
            expect(settings, key, "gemm", None)
        expect(settings, "bits", 4, None)
        expect(settings, "zero_point", True, None)
        expect(settings, "pack_method", "reorder", None)
        if str(settings.get("backend")).lower() == "llm-awq":
            expect(settings, "backend", "autoawq")
        kept, group_size = listed(settings, "modules_to_not_convert"), settings.get("group_size", 128)
        fixed = None if group_size == -1 else Scheme("awq", group_size=group_size)

        def choose(layer: Layer) -> Scheme | None:
            if any(part in layer.name for part in kept):
                return None
            return fixed or Scheme("awq", False, layer.in_features)

        return choose

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        whole_rows = all(scheme.block == layer.in_features for layer, scheme in layers.items())
        group_size = -1 if whole_rows and len(set(layers.values())) > 1 else self.only_scheme(layers).block
        fixed = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "gemm"}
        return fixed | {"group_size": group_size, "modules_to_not_convert": floats}

    def from_packed(self, packed: Packed) -> Tensors:
        return super().from_packed(packed) | {"scales": cast_if_exact(packed.tensors["scales"], torch.float16)}
