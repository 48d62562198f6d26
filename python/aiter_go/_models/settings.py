"""Writes each maker's `quantization_config`."""

from typing import Any

from aiter_go._models.packed import Scheme
from aiter_go._models.recipes import Layer, Settings


def write(layout: str, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
    """For a checkpoint with those packed layers, and those left in floats."""
    schemes = list(dict.fromkeys(layers.values()))
    if layout == "compressed-tensors":
        return _compressed_tensors(schemes, layers, floats)
    if layout == "awq" and len(schemes) > 1 and all(s.block == layer.in_features for layer, s in layers.items()):
        return _awq(-1, floats)
    if len(schemes) > 1:
        raise ValueError(f"layout {layout!r} holds one scheme, and the model has {' and '.join(map(str, schemes))}")
    if layout == "awq":
        return _awq(schemes[0].block, floats)
    if layout == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": floats}
    return {"quark": _quark, "modelopt": _modelopt}[layout](schemes[0], floats)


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


def _compressed_tensors(schemes: list[Scheme], layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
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


def _quark(scheme: Scheme, floats: list[str]) -> Settings:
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


def _modelopt(scheme: Scheme, floats: list[str]) -> Settings:
    spec = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    group = {"targets": ["Linear"], "weights": spec} | ({"input_activations": spec} if scheme.activations else {})
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4" if scheme.activations else "W4A16_NVFP4",
        "producer": {"name": "aiter_go"},
        "config_groups": {"group_0": group},
        "ignore": floats,
    }


def modelopt_file(settings: Settings) -> Settings:
    """The same as ModelOpt's own file has it."""
    quantization: dict[str, Any] = {"quant_algo": settings["quant_algo"], "group_size": 16, "kv_cache_quant_algo": None}
    return {"producer": settings["producer"], "quantization": quantization | {"exclude_modules": settings["ignore"]}}


def _awq(group_size: int, floats: list[str]) -> Settings:
    fixed = {"quant_method": "awq", "bits": 4, "zero_point": True, "version": "gemm"}
    return fixed | {"group_size": group_size, "modules_to_not_convert": floats}
