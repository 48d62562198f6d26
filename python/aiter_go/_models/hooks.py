"""All that depends on transformers' inner workings.

The makers' `quant_method` names are taken there, and stay so: our quantizer has a name of its own, which is passed to
`from_pretrained` and never written to a file.
"""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from aiter_go._models.export import export
from aiter_go._models.files import CONFIG, GENERATION_CONFIG, Folder
from aiter_go._models.linear import QuantizedLinear

MAX_BLOCKS = 1024


@register_quantization_config("aiter_go")
class Request(QuantizationConfigMixin):
    """Carries the function that swaps layers through transformers' loader."""

    def __init__(self, swap: Callable[[Any], None] | None = None, **_: Any) -> None:
        self.quant_method, self.swap = "aiter_go", swap  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("aiter_go")
class Quantizer(HfQuantizer):
    quantization_config: Request
    layout: str | None = None  # for saving

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        """transformers places the packed tensors as it does any that a checkpoint lacks. `load` fills them."""
        if self.quantization_config.swap is None:
            raise ValueError("quant_method is 'aiter_go', which no checkpoint has: use aiter_go.from_pretrained")
        self.quantization_config.swap(model)
        self.quantization_config.swap = None
        ours = r"\.(codes|scales|zeros|global_scale)$"
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), ours}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        # transformers forbids `.half()` and `.float()` of a quantized model, but packed layers bear them.
        model.is_quantized = False
        del model.config.quantization_config

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Makes the model's own `save_pretrained`, which a Trainer calls, write a maker's checkpoint too."""
        packed = any(isinstance(module, QuantizedLinear) for module in model.modules())
        if not packed or getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            return None, {}
        tensors, config = export(model, self.layout, lambda tensors: revert_weight_conversion(model, tensors))
        model.config.quantization_config = config
        return tensors, {}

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


def architecture(folder: Folder) -> tuple[Any, Any]:
    """The model's class, and its config without the maker's quantization."""
    file, values = folder.path / CONFIG, dict(folder.config)
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        known = f"one that transformers {transformers.__version__} knows (a checkpoint's own code is never run)"
        raise ValueError(f"{file}: model_type is {kind!r}, expected {known}")
    for key in ("num_hidden_layers", "n_layer", "num_layers"):  # transformers would build them all before any check
        if isinstance(values.get(key), int) and values[key] > MAX_BLOCKS:
            raise ValueError(f"{file}: {key} is {values[key]}, expected at most {MAX_BLOCKS}")
    values.pop("quantization_config", None)
    if isinstance(text := values.get("text_config"), dict):
        values["text_config"] = {key: value for key, value in text.items() if key != "quantization_config"}
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        config = config_class.from_dict(config_class._decode_special_floats(values))
        named = getattr(transformers, (config.architectures or ["-"])[0], None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named, config
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class], config
    except Exception as error:  # each config class has checks of its own
        raise ValueError(f"{file} does not describe a {kind} model ({type(error).__name__}: {error})") from error


def generation_config(folder: Folder) -> Any:
    values = folder.optional(GENERATION_CONFIG)
    try:
        return None if values is None else transformers.GenerationConfig.from_dict(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder.path / GENERATION_CONFIG}: {error}") from error


class Names:
    """Finds the module of `model` that a name in its checkpoint stands for."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._prefix = f"{model.base_model_prefix}."

    def _renamed(self, name: str) -> str:
        key = f"{name}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")

    def module(self, name: str) -> str | None:
        renamed = self._renamed(name)
        candidates = renamed, self._prefix + renamed, renamed.removeprefix(self._prefix), name
        return next((candidate for candidate in candidates if candidate in self._modules), None)

    def is_converted(self, name: str) -> bool:
        """Whether transformers splits, joins or permutes that layer's weight as it loads."""
        return any(each.rename_source_key(f"{self._renamed(name)}.weight")[1] for each in self._converters)
