"""compressed-tensors, which llm-compressor writes. It stores the reciprocals of global scales."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from aiter_go._checkpoints import int4
from aiter_go._checkpoints.makers.base import (
    Layer,
    Maker,
    Recipe,
    Settings,
    expect,
    fp8_blocks,
    int4_scheme,
    listed,
    matches,
    require_4_bits,
)
from aiter_go._formats import FLOATS, Packed, Scheme, Shapes, Tensors
from aiter_go._formats.base import ceil_div

_RECIPROCAL = ("global_scale", "input_scale")
_FORMATS = {"mxfp4-pack-quantized": "mxfp4", "nvfp4-pack-quantized": "nvfp4", "pack-quantized": "awq"}
_FP8 = ("float-quantized", "naive-quantized", "mxfp8-quantized")
_INDICES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Group:
    """One of `config_groups`, with 4-bit weights."""

    format: str
    scheme: Callable[[Layer], Scheme]
    targets: list[str]


@dataclass(frozen=True)
class CompressedTensors(Maker):
    """Its int4 has codes [N, K / 8], scales [N, groups] and zero points [N / 8, groups], all raised by 8."""

    # Whether int4 layers have zero points, and groups in act-order. None where only some have.
    symmetric: bool | None = True
    act_order: bool | None = False

    name = quant_method = "compressed-tensors"
    formats = ("mxfp4", "nvfp4", "awq")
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

    def read_config(self, settings: Settings) -> Recipe:
        for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            for use in transform["apply"]:
                expect(
                    use, "location", "weight_input", "weight_output", within="a run-time rotation's transform_config "
                )
        expect(settings.get("sparsity_config") or {}, "format", "dense", None, within="sparsity_config.")
        ignored = listed(settings, "ignore")
        entries = [entry for entry in settings["config_groups"].values() if entry.get("weights")]
        groups = [group for entry in entries if (group := _read_group(entry, settings.get("format")))]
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
        return Recipe(CompressedTensors(symmetric, act_order), schemes, excludes, blocks)

    def fitted(self, layers: Iterable[Packed]) -> Maker:
        return CompressedTensors(all(int4.is_symmetric(layer.tensors["zeros"]) for layer in layers))

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        schemes = list(dict.fromkeys(layers.values()))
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
        if scheme.format != "awq":
            return _fp4_group(scheme, targets)
        weights = {"num_bits": 4, "type": "int", "symmetric": self.symmetric, "dynamic": False}
        weights |= {"strategy": "group", "group_size": scheme.block}
        return {"targets": targets, "format": "pack-quantized", "weights": weights, "input_activations": None}

    def format_of(self, found: Tensors) -> str:
        dtypes = {role: tensor.dtype for role, tensor in found.items()}
        if dtypes.get("codes") == torch.int32 or "shape" in found:
            return "awq"
        return "nvfp4" if "global_scale" in found or dtypes.get("scales") == torch.float8_e4m3fn else "mxfp4"

    def sizes(self, format: str, found: Tensors) -> tuple[int, int]:
        n, words = found["codes"].shape
        if format != "awq":
            return super().sizes(format, found)
        return n, int(found["shape"][1]) if "shape" in found and found["shape"].shape == (2,) else 8 * words

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        if scheme.format != "awq":
            return super().shapes(scheme, n, k, found)
        groups = ceil_div(k, scheme.block)
        shapes: Shapes = {"codes": ((n, ceil_div(k, 8)), (torch.int32,)), "scales": ((n, groups), FLOATS)}
        if "zeros" in found and found["zeros"].dtype == torch.int8:  # older versions leave them unpacked
            shapes["zeros"] = (n, groups), (torch.int8,)
        elif "zeros" in found or self.symmetric is False:
            shapes["zeros"] = (ceil_div(n, 8), groups), (torch.int32,)
        if "groups" in found or self.act_order:
            shapes["groups"] = (k,), _INDICES
        return shapes | ({"shape": ((2,), _INDICES)} if "shape" in found else {})

    def to_packed(self, stored: Tensors, scheme: Scheme, n: int, k: int) -> Packed:
        if scheme.format == "awq":
            return Packed(scheme, _read_int4(stored, scheme, n, k))
        tensors = stored | {role: stored[role].reciprocal() for role in _RECIPROCAL if role in stored}
        return Packed(
            scheme, tensors | ({"global_divisor": stored["global_scale"]} if "global_scale" in stored else {})
        )

    def from_packed(self, packed: Packed) -> Tensors:
        stored = super().from_packed(packed)
        if packed.scheme.format == "awq":
            codes, scales = stored["codes"], stored["scales"].T
            shape = torch.tensor([len(scales), len(codes)])
            zeros = {} if self.symmetric else {"zeros": int4.zeros_from_awq(stored["zeros"]).T}
            return {"codes": int4.codes_from_awq(codes).T, "scales": scales, "shape": shape} | zeros
        stored |= {role: stored[role].reciprocal().reshape(1) for role in _RECIPROCAL if role in stored}
        if (divisor := packed.tensors.get("global_divisor")) is not None:
            stored["global_scale"] = divisor.reshape(1)
        return stored


def _targets(layers: dict[Layer, Scheme], scheme: Scheme, by_kind: bool) -> list[str]:
    own = [layer for layer in layers if layers[layer] == scheme]
    # vLLM's output layer is no "Linear", and may have another parent there.
    heads = [rf"re:(.*\.)?{re.escape(layer.name.rpartition('.')[2])}$" for layer in own if layer.is_head]
    return list(dict.fromkeys([*(layer.kind if by_kind else layer.name for layer in own), *heads]))


def _common(values: set[bool]) -> bool | None:
    return values.pop() if len(values) == 1 else None


def _read_group(entry: Settings, default_format: str | None) -> _Group | None:
    """None for FP8 weights. Activations of 8 bits stay floats."""
    weights, inputs = entry["weights"], entry.get("input_activations")
    expect(entry, "output_activations", None)
    stored = expect({"format": entry.get("format") or default_format}, "format", *_FORMATS, *_FP8)
    format = _FORMATS.get(stored)
    expect(weights, "num_bits", 4 if format else 8, within="weights.")
    expect(weights, "type", "int" if format == "awq" else "float", within="weights.")
    if format != "awq":
        expect(weights, "symmetric", True, None, within="weights.")
        expect(weights, "actorder", "weight", "static", False, None, within="weights.")
    if format is None:
        return None
    widths = (8, 16) if format == "awq" else (4, 8, 16)
    activations = inputs is not None and expect(inputs, "num_bits", *widths, within="input_activations.") == 4
    targets = listed(entry, "targets")
    if format == "awq":
        by_channel = expect(weights, "strategy", "group", "channel", None, within="weights.") == "channel"
        return _Group(format, int4_scheme(-1 if by_channel else weights.get("group_size")), targets)
    scheme = Scheme(format, activations)
    expect(weights, "group_size", scheme.block, within="weights.")
    if inputs is not None and activations:
        for key, value in (("type", "float"), ("group_size", scheme.block)):
            expect(inputs, key, value, within="input_activations.")
        expect(inputs, "symmetric", True, None, within="input_activations.")
        expect(inputs, "dynamic", True if format == "mxfp4" else "local", within="input_activations.")
    return _Group(format, lambda _: scheme, targets)


def _read_int4(stored: Tensors, scheme: Scheme, n: int, k: int) -> Tensors:
    codes, scales = int4.codes_to_awq(stored["codes"].T, k), int4.half_scales(stored["scales"]).T
    if (zeros := stored.get("zeros")) is None:
        zeros = codes.new_full((len(scales), codes.shape[1]), int4.EIGHTS)
    else:
        zeros = int4.zeros_to_awq(int4.to_words(zeros.T + 8) if zeros.dtype == torch.int8 else zeros.T)
    tensors = {"codes": codes, "scales": scales, "zeros": zeros}
    return tensors | (int4.sort_groups(codes, stored["groups"], scheme.block) if "groups" in stored else {})


def _fp4_group(scheme: Scheme, targets: list[str]) -> Settings:
    mx = scheme.format == "mxfp4"
    weights = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "group" if mx else "tensor_group",
        "group_size": scheme.block,
        "dynamic": False,
        "scale_dtype": "torch.uint8" if mx else "torch.float8_e4m3fn",
    }
    inputs = weights | {"dynamic": True if mx else "local"} if scheme.activations else None
    format = f"{scheme.format}-pack-quantized"
    return {"targets": targets, "format": format, "weights": weights, "input_activations": inputs}
