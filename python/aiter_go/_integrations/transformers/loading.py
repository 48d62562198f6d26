"""Drives a `Loader` from within transformers' own `from_pretrained`.

Its quantizer interface has no say in which tensors are read, nor in whose quantizer a checkpoint gets. The wrappers
here add that, and pass every other model on untouched.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers import AutoQuantizationConfig, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import CONFIG, HUB_OPTIONS, INDEX, WEIGHTS, Folder, read_json
from aiter_go._formats import FLOATS
from aiter_go._integrations.transformers.loader import Loader
from aiter_go._integrations.transformers.quantizer import Quantizer, Request

QUANT_METHOD = "aiter_go_loading"


@register_quantizer(QUANT_METHOD)
class LoadingQuantizer(Quantizer):
    """Its config is a `QuantizationConfig` or a `Stored`. The loaded model keeps a plain `Quantizer`."""

    loader: Loader | None = None
    report: Any = None  # transformers', of missing and unexpected tensors

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.job = quantization_config

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in FLOATS:
            raise ValueError(f"dtype is {dtype}, expected bfloat16, float16 or float32")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        with torch.device("cpu"):
            self.loader = self.job._loader(model, _folder(checkpoint_files))
        if self.loader is not None:
            self.prepare(model, self.loader)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        super()._process_model_after_weight_loading(model)
        model.hf_quantizer = Quantizer(Request())
        model.quantization_method = model.hf_quantizer.quantization_config.quant_method
        if self.loader is None:
            self.job._quantize(model, self.device)
            return
        report = self.report.to_dict()
        if self.loader.recipe is None:  # as for any float model, transformers has warned of what it made up
            report["missing_keys"] = ()
        elif type(model).__name__ not in (self.loader.folder.config.get("architectures") or [type(model).__name__]):
            body = "" if model.base_model is model else f"{model.base_model_prefix}."  # another task has another head
            report["missing_keys"] = [
                key for key in report["missing_keys"] if key.startswith(body) and "pooler." not in key
            ]
        self.loader.check(model, report, resize=True, quiet=True)
        self.loader.fill(model)
        model._loaded_from = str(self.loader.folder.path.absolute())


def _folder(files: list[str] | None) -> Folder | None:
    """The one whose usual safetensors are `files`, which they are not for pickles, a variant or a state dict."""
    if not files or not ((first := Path(files[0])).parent / CONFIG).exists():
        return None
    weights, index = first.parent / WEIGHTS, first.parent / INDEX
    sharded = not weights.exists() and index.exists() and first.name in read_json(index, 2**31)["weight_map"].values()
    return Folder(first.parent) if first == weights or sharded else None


def _read_from_loader(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def _load_pretrained_model(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        quantizer = call.arguments["load_config"].hf_quantizer
        if not isinstance(quantizer, LoadingQuantizer) or quantizer.loader is None or quantizer.report is not None:
            return original(*args, **kwargs)  # an adapter comes second, with the same quantizer
        if call.arguments["load_config"].ignore_mismatched_sizes:
            quantizer.loader.drop_misfits()
        call.arguments.update(state_dict=quantizer.loader.state_dict, checkpoint_files=None)
        result = original(*call.args, **call.kwargs)
        quantizer.report = result[0]
        return result

    return _load_pretrained_model


PreTrainedModel._load_pretrained_model = staticmethod(_read_from_loader(PreTrainedModel._load_pretrained_model))  # type: ignore[method-assign]


class Stored(Request):
    """Stands in for the quantization config of a 4-bit checkpoint."""

    def __init__(self, folder: Folder, recipe: makers.Recipe) -> None:
        self.quant_method, self.folder, self.recipe = QUANT_METHOD, folder, recipe  # type: ignore[assignment]

    def _loader(self, model: Any, folder: Folder | None) -> Loader:
        return Loader(self.folder, self.recipe, None, None, model.config.dtype, verbose=False)


class Restated(QuantizationConfigMixin):
    """A checkpoint's config as parsed by a tool, such as lm-eval, that then passes it to `from_pretrained`.

    transformers' own class for it may need the maker's package.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        vars(self).update(settings)


def _stored(name: Any, options: dict[str, Any]) -> Stored | None:
    """None for all that transformers has to deal with, which includes naming what is wrong with a folder."""
    given = options.get("quantization_config")
    if not isinstance(name, str | os.PathLike) or options.get("gguf_file") or not isinstance(given, Restated | None):
        return None
    try:
        folder = Folder(name, **{key: options[key] for key in HUB_OPTIONS if key in options})
        recipe = makers.find(folder)
    except (OSError, ValueError):
        return None
    if given is not None and given.to_dict() != folder.config.get("quantization_config"):
        return None
    return None if recipe is None else Stored(folder, recipe)


@functools.cache
def install() -> None:
    load, get_quantizer = inspect.getattr_static(PreTrainedModel, "from_pretrained"), modeling_utils.get_hf_quantizer
    parse, asked_by_transformers = AutoQuantizationConfig.from_dict, ContextVar("asked_by_transformers", default=False)

    def from_dict(cls: Any, quantization_config_dict: Any) -> Any:
        if not asked_by_transformers.get():
            with contextlib.suppress(ValueError):
                makers.read(quantization_config_dict, CONFIG)
                return Restated(quantization_config_dict)
        return parse(quantization_config_dict)

    @functools.wraps(load.__func__)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        if stored := _stored(pretrained_model_name_or_path, kwargs):
            kwargs["quantization_config"] = stored
        return load.__func__(cls, pretrained_model_name_or_path, *args, **kwargs)

    @functools.wraps(get_quantizer)
    def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(quantization_config, Stored):  # `config` is this call's own copy
            for holder in (config, config.get_text_config(decoder=True)):
                vars(holder).pop("quantization_config", None)
        elif isinstance(quantization_config, Restated):
            quantization_config = parse(quantization_config.to_dict())
        before = asked_by_transformers.set(True)
        try:
            return get_quantizer(config, quantization_config, *args, **kwargs)
        finally:
            asked_by_transformers.reset(before)

    AutoQuantizationConfig.from_dict = classmethod(from_dict)  # type: ignore[method-assign, assignment]
    PreTrainedModel.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign, assignment]
    modeling_utils.get_hf_quantizer = get_hf_quantizer
