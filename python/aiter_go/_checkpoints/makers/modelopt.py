"""NVIDIA ModelOpt."""

from fnmatch import fnmatchcase

from aiter_go._checkpoints.files import MODELOPT_CONFIG
from aiter_go._checkpoints.makers.base import Chooser, Layer, Maker, Settings, expect, listed
from aiter_go._formats import Scheme


class ModelOpt(Maker):
    name = quant_method = "modelopt"
    formats = ("nvfp4",)
    suffixes = {
        "codes": "weight",
        "scales": "weight_scale",
        "global_scale": "weight_scale_2",
        "input_scale": "input_scale",
    }
    config_file = MODELOPT_CONFIG

    def claims(self, settings: Settings) -> bool:
        method = settings.get("quant_method")
        return method.lower().startswith(self.quant_method) if method else "quant_algo" in settings

    def read_config(self, settings: Settings) -> Chooser:
        def scheme(entry: Settings) -> Scheme:
            expect(entry, "group_size", 16, None)
            return Scheme("nvfp4", expect(entry, "quant_algo", "nvfp4", "w4a16_nvfp4") == "nvfp4")

        settings = settings.get("quantization", settings)
        excluded = listed(settings, "ignore") + listed(settings, "exclude_modules")
        mixed = settings.get("quant_algo") == "MIXED_PRECISION"
        by_name = {name: scheme(entry) for name, entry in settings["quantized_layers"].items()} if mixed else {}
        default = None if mixed else scheme(settings)

        def choose(layer: Layer) -> Scheme | None:
            if any(fnmatchcase(layer.name, pattern) for pattern in excluded):
                return None
            return by_name.get(layer.name) or by_name.get(layer.name.rsplit(".", 2)[0], default)  # experts go as one

        return choose

    def write_config(self, layers: dict[Layer, Scheme], floats: list[str]) -> Settings:
        scheme = self.only_scheme(layers)
        spec = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
        group = {"targets": ["Linear"], "weights": spec} | ({"input_activations": spec} if scheme.activations else {})
        return {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4" if scheme.activations else "W4A16_NVFP4",
            "producer": {"name": "aiter_go"},
            "config_groups": {"group_0": group},
            "ignore": floats,
        }

    def extra_files(self, settings: Settings) -> dict[str, Settings]:
        fixed = {"quant_algo": settings["quant_algo"], "group_size": 16, "kv_cache_quant_algo": None}
        quantization = fixed | {"exclude_modules": settings["ignore"]}
        return {MODELOPT_CONFIG: {"producer": settings["producer"], "quantization": quantization}}
