"""compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from aiter_go._checkpoints import int4
from aiter_go._checkpoints.files import Entry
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
from aiter_go._checkpoints.makers.compressed_tensors.packings import MXFP4, NVFP4, Int4, expect_plain_floats
from aiter_go._formats import Packed, Scheme, Shapes, Tensors

_FP8 = ("float-quantized", "naive-quantized", "mxfp8-quantized")
_UNPACKED = ("int-quantized", "naive-quantized")  # int4 beside 8-bit activations, with a byte for each weight


@dataclass(frozen=True)
class _Group:
    """One of `config_groups`, with 4-bit weights."""

    format: str
    scheme: Callable[[Layer], Scheme]
    targets: list[str]


class CompressedTensors(Maker):
    name = quant_method = "compressed-tensors"
    suffixes = {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "global_scale": "weight_global_scale",
        "input_scale": "input_global_scale",
        "zeros": "weight_zero_point",
        "groups": "weight_g_idx",
        "shape": "weight_shape",
    }
    extras = ("embeddings",)

    def __init__(self, integers: Int4 | None = None) -> None:
        self._packings = {packing.format: packing for packing in (MXFP4, NVFP4, integers or Int4())}
        self.formats = tuple(self._packings)

    def read_config(self, settings: Settings) -> Recipe:
        for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            for use in transform["apply"]:
                expect(
                    use, "location", "weight_input", "weight_output", within="a run-time rotation's transform_config "
                )
        expect(settings.get("sparsity_config") or {}, "format", "dense", None, within="sparsity_config.")
        ignored = listed(settings, "ignore")
        entries = [entry for entry in settings["config_groups"].values() if entry.get("weights")]
        groups = [group for entry in entries if (group := self._read_group(entry, settings.get("format")))]
        require_4_bits(groups)
        by_format = {name: [group for group in groups if group.format == name] for name in self.formats}
        by_target = {(group.format, target): group for group in groups for target in group.targets}
        regexes = sorted({target for _, target in by_target if target.startswith("re:")})

        def schemes(layer: Layer, format: str) -> Scheme | None:
            if len(candidates := by_format[format]) > 1:
                found = (regex for regex in regexes if (format, regex) in by_target and matches(layer.name, regex))
                target = layer.name if (format, layer.name) in by_target else next(found, layer.kind)
                return by_target.get((format, target), candidates[0]).scheme(layer)
            return candidates[0].scheme(layer) if candidates else None

        def excludes(layer: Layer) -> bool:
            names = layer.name, layer.kind
            return any(matches(layer.name, name) if name[:3] == "re:" else name in names for name in ignored)

        weights = [entry["weights"] for entry in entries]
        integers = [spec for spec in weights if spec.get("type", "int") == "int"]
        symmetric = _common({spec.get("symmetric") is not False for spec in integers})
        act_order = _common({spec.get("actorder") in ("group", "dynamic", True) for spec in integers})
        eights = (spec for spec in weights if spec["num_bits"] == 8)
        sizes = (spec.get("block_structure") or (spec.get("group_size") and (1, spec["group_size"])) for spec in eights)
        blocks = fp8_blocks(*(size for size in sizes if size != (1, -1)))
        return Recipe(CompressedTensors(Int4(symmetric, act_order)), schemes, excludes, blocks)

    def _read_group(self, entry: Settings, default_format: str | None) -> _Group | None:
        """None for FP8 weights."""
        weights, by_name = entry["weights"], {packing.name: packing for packing in self._packings.values()}
        expect(entry, "output_activations", None)
        if (weights.get("num_bits"), weights.get("type", "int")) == (4, "int"):
            by_name |= dict.fromkeys(_UNPACKED, self._packings[Int4.format])
        packing = by_name.get(expect({"format": entry.get("format") or default_format}, "format", *by_name, *_FP8))
        expect(weights, "num_bits", 4 if packing else 8, within="weights.")
        if packing is None:
            expect_plain_floats(weights)
            return None
        scheme = packing.read_group(weights, entry.get("input_activations"))
        return _Group(packing.format, scheme, listed(entry, "targets"))

    def fitted(self, layers: Iterable[Packed]) -> Maker:
        return CompressedTensors(Int4(all(int4.is_symmetric(layer.tensors["zeros"]) for layer in layers)))

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        experts = (scheme for layer, scheme in layers.items() if ".experts." in layer.name)
        schemes = list(dict.fromkeys([*experts, *layers.values()]))  # transformers reads experts by the first group
        groups = [self._group(scheme, _targets(layers, scheme, by_kind=len(schemes) == 1)) for scheme in schemes]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": floats,
        }

    def _group(self, scheme: Scheme, targets: list[str]) -> Settings:
        packing = self._packings[scheme.format]
        weights, inputs = packing.write_group(scheme)
        return {"targets": targets, "format": packing.name, "weights": weights, "input_activations": inputs}

    def split(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Unpacked codes are called "weight"."""
        return {
            f"{name}_packed" if name.endswith(".weight") and entry.mapped.dtype == torch.int8 else name: entry
            for name, entry in entries.items()
        }

    def format_of(self, found: Tensors) -> str:
        dtypes = {role: tensor.dtype for role, tensor in found.items()}
        if dtypes.get("codes") in (torch.int32, torch.int8) or "shape" in found:
            return Int4.format
        return (NVFP4 if "global_scale" in found or dtypes.get("scales") == NVFP4.scale_dtype else MXFP4).format

    def sizes(self, format: str, found: Tensors) -> tuple[int, int]:
        return self._packings[format].sizes(found)

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        return self._packings[scheme.format].shapes(scheme, n, k, found)

    def to_packed(self, stored: Tensors, scheme: Scheme, n: int, k: int) -> Packed:
        return Packed(scheme, self._packings[scheme.format].to_packed(stored, scheme, k))

    def from_packed(self, packed: Packed) -> Tensors:
        return self._packings[packed.scheme.format].from_packed(packed.tensors)


def _targets(layers: dict[Layer, Scheme], scheme: Scheme, by_kind: bool) -> list[str]:
    own = [layer for layer in layers if layers[layer] == scheme]
    # vLLM's output layer is no "Linear", and may have another parent there.
    heads = [rf"re:(.*\.)?{re.escape(layer.name.rpartition('.')[2])}$" for layer in own if layer.is_head]
    return list(dict.fromkeys([*(layer.kind if by_kind else layer.name for layer in own), *heads]))


def _common(values: set[bool]) -> bool | None:
    return values.pop() if len(values) == 1 else None
