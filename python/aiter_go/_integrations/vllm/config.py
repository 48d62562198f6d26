"""What vLLM knows as the quantization "aiter_go". Every vLLM process imports this file, so it imports little."""

from typing import Any

import torch
import vllm
from packaging.version import Version
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from aiter_go._integrations.vllm import NAME

OLDEST, NEWEST = (0, 26), (0, 36)


class AiterGoConfig(QuantizationConfig):
    """vLLM makes it in its first process and sends it to the workers, where the first layer opens the checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        if not OLDEST <= Version(vllm.__version__).release[:2] <= NEWEST:
            supported = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
            raise ValueError(f"vLLM's version is {vllm.__version__}, and --quantization {NAME} needs {supported}")
        self.mappers: list[Any] = []
        self.loading: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loading": None}

    def __getattr__(self, name: str) -> Any:
        """The layers that run on vLLM's own methods look here for settings such as `kv_cache_scheme`."""
        stock = getattr(vars(self).get("loading"), "stock", None)
        if stock is None or name.startswith("__"):
            raise AttributeError(name)
        return getattr(stock, name)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **_: Any) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AiterGoConfig":
        return cls()  # vLLM has rewritten parts of `config`; the makers read the file

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        self.model_name = model_name

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mappers.append(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if self.loading is None:
            from aiter_go._integrations.vllm.loading import Loading

            self.loading = Loading(self.model_name)
        while self.mappers:
            self.loading.rename(self.mappers.pop(0))
        return self.loading.method(layer, prefix, self.packed_modules_mapping)

    def get_cache_scale_mapper(self) -> Any:
        stock = getattr(self.loading, "stock", None)
        return stock.get_cache_scale_mapper() if stock else super().get_cache_scale_mapper()


def register() -> None:
    """The entry point, which vLLM calls in each of its processes, with or without the option."""
    register_quantization_config(NAME)(AiterGoConfig)
