"""Has transformers' own `from_pretrained` give models with packed layers."""

import copy
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import Folder
from aiter_go._models.load import require_libraries
from aiter_go._models.quantize import quantize_model, tokenizer_of
from aiter_go._quantize.calibrated import Calibration
from aiter_go._quantize.plan import Plan, choose


@dataclass
class QuantizationConfig:
    """The `quantization_config` with which any `from_pretrained` of transformers quantizes a float checkpoint.

    The fields are the arguments of `quantize_model`. Safetensors are quantized layer by layer as they are read.
    """

    format: str = "mxfp4"
    _: dataclasses.KW_ONLY
    activations: bool = False
    skip: str | Iterable[str] = ()
    head: bool = False
    group_size: int | None = None
    method: str = "nearest"
    data: Any = dataclasses.field(default=None, repr=False)
    verbose: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.skip, Iterable) and not isinstance(self.skip, str):
            self.skip = list(self.skip)
        choose(nn.Module(), self.format, self.activations, (), self.head, self.group_size)  # fails before any download
        Calibration(self.method)

    def __deepcopy__(self, memo: Any) -> "QuantizationConfig":
        """transformers copies its configs, and `data` may be large or an iterator."""
        return copy.copy(self)

    @property
    def quant_method(self) -> str:
        """transformers looks its quantizer up by this name, which is registered only now."""
        from aiter_go._integrations.transformers.loading import QUANT_METHOD

        return QUANT_METHOD

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, **{name: v for name, v in vars(self).items() if name != "data"}}

    def _plan(self, model: nn.Module) -> Plan:
        return choose(model, self.format, self.activations, self.skip, self.head, self.group_size)

    def _loader(self, model: Any, folder: Folder | None) -> Any:
        """None has transformers load the floats, and `_quantize` follows."""
        from aiter_go._integrations.transformers.loader import Loader

        if folder is None:
            return None
        if makers.find(folder) is not None:
            raise ValueError(f"{folder.name} is quantized already: use aiter_go.install_in_transformers() to load it")
        calibration = Calibration(self.method, self.data, None, tokenizer_of)
        return Loader(folder, None, self._plan, self.activations, model.config.dtype, self.verbose, calibration)

    def _quantize(self, model: nn.Module, device: torch.device | None) -> None:
        quantize_model(model, device=device, **vars(self))
        if device is not None:
            model.to(device)


def install_in_transformers() -> None:
    """Makes transformers' `from_pretrained` open 4-bit checkpoints with our layers, for the rest of this process.

    That covers what is built on it, such as pipelines, peft and sentence-transformers, and needs no maker's package.
    Other checkpoints, and calls with another `quantization_config` than the checkpoint's, load as before.
    """
    require_libraries()
    from aiter_go._integrations.transformers import loading

    loading.install()
