"""compressed-tensors, which llm-compressor writes. It stores the reciprocals of global scales."""

from aiter_go._checkpoints.makers.base import Chooser, Layer, Maker, Settings, expect, listed, matches
from aiter_go._formats import Packed, Scheme, Tensors

_RECIPROCAL = ("global_scale", "input_scale")


class CompressedTensors(Maker):
    name = quant_method = "compressed-tensors"
    formats = ("mxfp4", "nvfp4")
    suffixes = {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "global_scale": "weight_global_scale",
        "input_scale": "input_global_scale",
    }

    def read_config(self, settings: Settings) -> Chooser:
        def scheme(group: Settings) -> Scheme:
            holder = group if group.get("format") or settings.get("format") == "mixed-precision" else settings
            format = expect(holder, "format", "mxfp4-pack-quantized", "nvfp4-pack-quantized")[:5]
            found = Scheme(format, group.get("input_activations") is not None)
            for part in ("weights", "input_activations")[: 1 + found.activations]:
                for key, value in (("num_bits", 4), ("type", "float"), ("group_size", found.block)):
                    expect(group[part], key, value, within=f"{part}.")
                expect(group[part], "symmetric", True, None, within=f"{part}.")
                expect(group[part], "actorder", "weight", "static", False, None, within=f"{part}.")
            if found.activations:
                dynamic = True if format == "mxfp4" else "local"
                expect(group["input_activations"], "dynamic", dynamic, within="input_activations.")
            expect(group, "output_activations", None)
            return found

        for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            for use in transform["apply"]:
                expect(
                    use, "location", "weight_input", "weight_output", within="a run-time rotation's transform_config "
                )
        expect(settings.get("sparsity_config") or {}, "format", "dense", None, within="sparsity_config.")
        ignored = listed(settings, "ignore")
        groups = [(scheme(group), listed(group, "targets")) for group in settings["config_groups"].values()]
        targets = {target: found for found, names in groups for target in names}
        regexes = sorted(target for target in targets if target.startswith("re:"))

        def choose(layer: Layer) -> Scheme | None:
            if any(
                matches(layer.name, name) if name[:3] == "re:" else name in (layer.name, layer.kind) for name in ignored
            ):
                return None
            candidates = (layer.name, *(regex for regex in regexes if matches(layer.name, regex)), layer.kind)
            return next((targets[match] for match in candidates if match in targets), None)

        return choose

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        schemes = list(dict.fromkeys(layers.values()))
        if len(schemes) == 1:
            groups = [_group(schemes[0], sorted({layer.kind for layer in layers}))]
        else:
            groups = [_group(scheme, [layer.name for layer in layers if layers[layer] == scheme]) for scheme in schemes]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": floats,
        }

    def to_packed(self, stored: Tensors, scheme: Scheme) -> Packed:
        tensors = stored | {role: stored[role].reciprocal() for role in _RECIPROCAL if role in stored}
        return Packed(
            scheme, tensors | ({"global_divisor": stored["global_scale"]} if "global_scale" in stored else {})
        )

    def from_packed(self, packed: Packed) -> Tensors:
        stored = super().from_packed(packed)
        stored |= {role: stored[role].reciprocal().reshape(1) for role in _RECIPROCAL if role in stored}
        if (divisor := packed.tensors.get("global_divisor")) is not None:
            stored["global_scale"] = divisor.reshape(1)
        return stored


def _group(scheme: Scheme, targets: list[str]) -> Settings:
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
