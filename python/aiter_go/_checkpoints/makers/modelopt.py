"""NVIDIA ModelOpt."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from aiter_go._checkpoints.files import MODELOPT_CONFIG, Entry
from aiter_go._checkpoints.makers.base import Layer, Maker, Recipe, Settings, expect, fp8_blocks, listed, require_4_bits
from aiter_go._formats import FLOATS, Packed, Scheme, Shapes, Tensors

# FP8 activations stay floats.
_ALGORITHMS = {
    "nvfp4": Scheme("nvfp4", True),
    "nvfp4_awq": Scheme("nvfp4", True),
    "w4a16_nvfp4": Scheme("nvfp4"),
    "w4a8_nvfp4_fp8": Scheme("nvfp4"),
    "mxfp4": Scheme("mxfp4", True),
    "w4a16_mxfp4": Scheme("mxfp4"),
    "w4a8_mxfp4_fp8": Scheme("mxfp4"),
}
_FP8 = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales", "mxfp8")
_WIDE = "w4a8_nvfp4_fp8"  # whose blocks have 32 weights


@dataclass(frozen=True)
class ModelOpt(Maker):
    wide_blocks: bool = False  # whether some NVFP4 layers have them
    smoothed: bool = False  # whether the model to write has a pre_quant_scale

    name = quant_method = "modelopt"
    formats = ("nvfp4",)
    suffixes = {
        "codes": "weight",
        "scales": "weight_scale",
        "global_scale": "weight_scale_2",
        "input_scale": "input_scale",
        "input_factors": "pre_quant_scale",
    }
    config_file = MODELOPT_CONFIG
    extras = ("input_factors", "embeddings")

    def claims(self, settings: Settings) -> bool:
        method = (settings.get("quant_method") or "fp8").lower()  # a model made from one in FP8 keeps that name
        return method.startswith(self.quant_method) or (method == "fp8" and "quant_algo" in settings)

    def read_config(self, settings: Settings) -> Recipe:
        settings = settings.get("quantization", settings)
        excluded = listed(settings, "ignore") + listed(settings, "exclude_modules")
        mixed = settings.get("quant_algo") in ("MIXED_PRECISION", None) and "quantized_layers" in settings
        entries = settings["quantized_layers"] if mixed else {"": settings}
        algorithms = {name: _algorithm(entry) for name, entry in entries.items()}
        by_name = {name: _ALGORITHMS[algorithm] for name, algorithm in algorithms.items() if algorithm not in _FP8}
        require_4_bits(by_name.values())
        groups = (settings.get("config_groups") or {}).values()
        if not mixed and groups and not any(group.get("input_activations") for group in groups):
            by_name[""] = Scheme(by_name[""].format)  # older versions call weight-only models "NVFP4" too
        distinct = set(by_name.values())

        def schemes(layer: Layer, format: str) -> Scheme | None:
            found = by_name.get(layer.name) or by_name.get(layer.name.rsplit(".", 2)[0])  # experts go as one
            if found and found.format == format:
                return found
            return min((each for each in distinct if each.format == format), key=lambda s: s.activations, default=None)

        sides = {entries[name].get("group_size") or 128 for name, each in algorithms.items() if each in _FP8[2:4]}
        blocks = fp8_blocks(settings.get("weight_block_size"), *((side, side) for side in sides))
        maker = ModelOpt(wide_blocks=_WIDE in algorithms.values())
        return Recipe(maker, schemes, lambda layer: any(fnmatchcase(layer.name, each) for each in excluded), blocks)

    def fitted(self, layers: Iterable[Packed]) -> Maker:
        return ModelOpt(smoothed=any("input_factors" in layer.tensors for layer in layers))

    def format_of(self, found: Tensors) -> str:
        is_mx = "global_scale" not in found and "scales" in found and found["scales"].dtype == torch.uint8
        return "mxfp4" if is_mx else "nvfp4"

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        shapes = super().shapes(scheme, n, k, found)
        if self.wide_blocks and "scales" in found and found["scales"].shape == (n, k / 32):
            shapes["scales"] = (n, k // 32), shapes["scales"][1]
        return shapes | ({"input_factors": ((k,), FLOATS)} if "input_factors" in found else {})

    def to_packed(self, stored: Tensors, scheme: Scheme, n: int, k: int) -> Packed:
        if (scales := stored["scales"]).shape[1] * scheme.block < k:
            stored = stored | {"scales": scales.view(torch.uint8).repeat_interleave(2, 1).view(scales.dtype)}
        return Packed(scheme, stored)

    def split(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Llama 4's and gpt-oss's experts are stacked: `experts.P` [E, K/2, N], `P_weight_scale` and so on."""
        entries = dict(entries)
        for stack in [name for name in entries if re.fullmatch(r".*\.experts\.(gate_up|down)_proj", name)]:
            if f"{stack}_weight_scale" in entries:
                entries |= self._unstack(entries, stack)
        return entries

    def _unstack(self, entries: dict[str, Entry], stack: str) -> dict[str, Entry]:
        mixture, _, projection = stack.rpartition(".")
        names = {suffix: f"{stack}_{suffix}" for suffix in (*self.suffixes.values(), "bias")} | {"weight": stack}
        stored = {suffix: entries.pop(name) for suffix, name in names.items() if name in entries}
        # gpt-oss, the one with biases, has gate and up rows that alternate, and keeps them as one layer.
        leaves = ("gate_proj", "up_proj") if projection == "gate_up_proj" and "bias" not in stored else (projection,)
        count, layers = len(stored["weight"].mapped) if stored["weight"].mapped.dim() else 0, {}
        for suffix, entry in stored.items():
            rank, shape = {"weight": 3, "weight_scale": 3, "bias": 2}.get(suffix, 1), entry.mapped.shape
            is_shared = rank == 1 and entry.mapped.numel() == 1
            if not is_shared and (len(shape) != rank or shape[0] != count or (rank == 3 and shape[2] % len(leaves))):
                raise ValueError(f"{entry} has shape {list(shape)}, expected {rank} dimensions, for {count} experts")
            for expert, (part, leaf) in itertools.product(range(count), enumerate(leaves)):
                view = partial(_rows, part, len(leaves)) if rank == 3 else None
                layers[f"{mixture}.{expert}.{leaf}.{suffix}"] = entry if is_shared else entry.part(expert, view)
        return layers

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        scheme = self.only_scheme(
            {layer: each for layer, each in layers.items() if layer.kind != "Embedding"} or layers
        )
        spec = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        group = {"targets": ["Linear"], "weights": spec} | ({"input_activations": spec} if scheme.activations else {})
        return {
            "quant_method": "modelopt",
            "quant_algo": ("NVFP4_AWQ" if self.smoothed else "NVFP4") if scheme.activations else "W4A16_NVFP4",
            "producer": {"name": "aiter_go"},
            "config_groups": {"group_0": group},
            "ignore": floats,
        }

    def extra_files(self, settings: Settings) -> dict[str, Settings]:
        fixed = {"quant_algo": settings["quant_algo"], "group_size": 16, "kv_cache_quant_algo": None}
        quantization = fixed | {"exclude_modules": settings["ignore"]}
        return {MODELOPT_CONFIG: {"producer": settings["producer"], "quantization": quantization}}


def _algorithm(entry: Settings) -> str:
    algorithm = expect(entry, "quant_algo", *_ALGORITHMS, *_FP8)
    if algorithm in _ALGORITHMS:
        expect(entry, "group_size", _ALGORITHMS[algorithm].block, *[32] * (algorithm == _WIDE), None)
    return algorithm


def _rows(part: int, parts: int, transposed: Tensor) -> Tensor:
    return transposed.T.tensor_split(parts)[part]
