"""Takes part in transformers' loading and saving.

The makers' `quant_method` names are taken there, and stay so: our quantizer has a name of its own, which is passed to
`from_pretrained` and never written to a file.
"""

import dataclasses
import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from aiter_go._checkpoints.export import PackedModule, export
from aiter_go._formats import FLOATS
from aiter_go._integrations.transformers import portability, rearranged
from aiter_go._integrations.transformers.calibrating import only_device
from aiter_go._integrations.transformers.experts import stored_projections
from aiter_go._integrations.transformers.loader import Loader
from aiter_go._integrations.transformers.names import Names
from aiter_go._nn import mixtures, unpacking


@register_quantization_config("aiter_go")
class Request(QuantizationConfigMixin):
    """Asks transformers for our quantizer, and tells that where the weights come from."""

    method = "nearest"

    def __init__(self, loader: Loader | None = None, **_: Any) -> None:
        self.quant_method, self.loader = "aiter_go", loader  # type: ignore[assignment]
        if loader is not None:
            self.method = loader.calibration.method

    def __deepcopy__(self, memo: Any) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("aiter_go")
class Quantizer(HfQuantizer):
    quantization_config: Request
    layout: str | None = None  # for saving
    device: torch.device | None = None  # for calibrating

    def update_device_map(self, device_map: Any) -> Any:
        """Floats that are to be calibrated for one device wait on the host, and visit it block by block."""
        if self.quantization_config.method != "nearest":
            self.device = only_device(device_map)
        return device_map if self.device is None else {"": torch.device("cpu")}

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        loader, self.quantization_config.loader = self.quantization_config.loader, None
        if loader is None:
            raise ValueError("quant_method is 'aiter_go', which no checkpoint has: use aiter_go.from_pretrained")
        self.prepare(model, loader)

    def prepare(self, model: Any, loader: Loader) -> None:
        """transformers places the packed tensors as it does any that a checkpoint lacks. The loader fills them."""
        loader.calibration = dataclasses.replace(loader.calibration, device=self.device)
        with torch.device("cpu"):  # transformers has made the meta device the default
            loader.prepare(model)
        ours = r"\.(codes|scales|zeros|global_scale)$"
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), ours}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # transformers forbids `.half()` and `.float()` of a quantized model, but packed layers bear them.
        model.is_quantized = False
        del model.config.quantization_config
        _mark_for_training(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Makes the model's own `save_pretrained`, which a Trainer calls, write a maker's checkpoint too."""
        saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
        if saves_adapter or not mixtures.has_packed_weights(model):
            return None, {}
        with mixtures.apart(model, functools.partial(stored_projections, model, Names(model))):
            floats = rearranged.exempt(model, mixtures.names_of(model, PackedModule))
            tensors, config = export(model, self.layout, functools.partial(revert_weight_conversion, model), floats)
        portability.warn_of(portability.obstacles(model, config))
        model.config.quantization_config = config
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """What `model.dequantize()` calls. It works in place."""
        if dtype not in (None, *FLOATS):
            raise ValueError(f"dtype is {dtype}, expected bfloat16, float16 or float32")
        unpacking.unpack(model, dtype, Conv1D)
        parts: list[Any] = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
        for part in parts:
            if isinstance(vars(part).get("hf_quantizer"), Quantizer):
                del part.hf_quantizer
            vars(part).pop("quantization_method", None)
            vars(part.config).pop("quantization_config", None)
            vars(part)["is_quantized"], part.config.dtype = False, dtype or part.config.dtype
        for parameter in model.parameters() if dtype else ():  # not the buffers: rotary frequencies stay in fp32
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def attach(model: Any) -> None:
    """Has every transformers model within `model` save its packed layers properly."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and getattr(module, "hf_quantizer", None) is None:
            vars(module)["hf_quantizer"] = Quantizer(Request())
            _mark_for_training(module)


def _mark_for_training(model: Any) -> None:
    """peft's `prepare_model_for_kbit_training` knows quantized models by a closed list of marks.

    Nothing else reads this one. It turns checkpointing on, and spares the cast to fp32, which has no fast product.
    """
    model.hqq_quantized = True


_count_parameters = transformers.PreTrainedModel.num_parameters


@functools.wraps(_count_parameters)
def _num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    packed = 0 if only_trainable else unpacking.count_weights(self, not exclude_embeddings)
    return _count_parameters(self, only_trainable, exclude_embeddings) + packed


# Packed weights are buffers, and a quantizer is not asked about them. Other models count as before.
transformers.PreTrainedModel.num_parameters = _num_parameters  # type: ignore[method-assign]
