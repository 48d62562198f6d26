"""DeepSeek-V4: MXFP4 experts in a checkpoint that calls itself FP8, as its other layers are."""

import torch

from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings, expect, fp8_blocks
from aiter_go._formats import Packed, Scheme, Shapes, Tensors


class DeepSeek(Maker):
    name, quant_method = "deepseek", "fp8"
    formats = ()
    suffixes = {"codes": "weight", "scales": "scale"}
    config_keys = ("expert_dtype",)

    def read_config(self, settings: Settings) -> Recipe:
        expect(settings, "expert_dtype", "fp4", within="quant_method is 'fp8' and ")
        blocks = fp8_blocks(settings.get("weight_block_size"))
        return Recipe(self, lambda *_: Scheme("mxfp4"), lambda layer: ".experts." not in layer.name, blocks)

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        raise ValueError("DeepSeek's layout is only read")

    def format_of(self, found: Tensors) -> str:
        return "mxfp4"

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        shapes = scheme.shapes(n, k)
        return shapes | {"codes": (shapes["codes"][0], (torch.int8, torch.uint8))}

    def to_packed(self, stored: Tensors, scheme: Scheme, n: int, k: int) -> Packed:
        return Packed(scheme, stored | {"codes": stored["codes"].view(torch.uint8)})
