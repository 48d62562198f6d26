"""Loads a checkpoint as a transformers model with packed layers."""

import contextlib
import importlib.util
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from aiter_go._checkpoints import contents, makers
from aiter_go._checkpoints.files import CONFIG, HUB_OPTIONS, Folder
from aiter_go._formats import FLOATS
from aiter_go._quantize.calibrated import Calibration
from aiter_go._quantize.plan import Plan, choose


def from_pretrained(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    activations: bool | None = None,
    skip: str | Iterable[str] = (),
    head: bool = False,
    group_size: int | None = None,
    method: str = "nearest",
    data: Any = None,
    dtype: torch.dtype | str | None = None,
    verbose: bool = True,
    **kwargs: Any,
) -> Any:
    """Loads a 4-bit checkpoint, of any kind that docs/checkpoints.md lists, from a folder or the model hub.

    The result is a transformers model whose weights stay in 4 bits. Its layers are W4A4 where the config says so,
    unless `activations` is False. With `format`, `path` is a float checkpoint instead, which is quantized layer by
    layer as `quantize_model` would. `dtype` is that of activations and other weights. `revision`, `token`, `cache_dir`,
    `local_files_only`, `force_download` and `subfolder` say where the files are. Other keywords, such as `device_map`,
    `config` or a config's field, mean what they do in transformers.

    With a `method` other than "nearest", the floats stay in the host's memory, and a `device_map` of one GPU gets them
    block by block.
    """
    require_libraries()
    from aiter_go._integrations.transformers import architecture
    from aiter_go._integrations.transformers.calibrating import load_tokenizer
    from aiter_go._integrations.transformers.loader import Loader
    from aiter_go._integrations.transformers.quantizer import Request

    hub_options = {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}
    folder = Folder(path, **hub_options)
    calibration = Calibration(method, data, None, partial(load_tokenizer, name=folder.name, **hub_options))
    recipe = makers.find(folder)
    if recipe is None and format is None:
        raise ValueError(f"{folder.path / CONFIG} has no quantization_config: pass a format to quantize the model")
    if recipe is not None and (format is not None or skip or head or group_size is not None):
        raise ValueError(f"{folder.name} is quantized already: expected no format, skip, head or group_size")
    if recipe is not None and (method != "nearest" or data is not None):
        raise ValueError(f"{folder.name} is quantized already: expected no method or data")
    dtype, resize = dtype or kwargs.pop("torch_dtype", None), kwargs.pop("ignore_mismatched_sizes", False)
    model_class, config = architecture.architecture(folder, kwargs)
    dtype = _choose_dtype(dtype, config.dtype, recipe)

    def plan(model: nn.Module) -> Plan:
        return choose(model, format or "", bool(activations), skip, head, group_size)

    loader = Loader(folder, recipe, None if recipe else plan, activations, dtype, verbose, calibration)
    loader.resize = resize
    try:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=loader.state_dict,
            quantization_config=Request(loader),
            generation_config=kwargs.pop("generation_config", None) or architecture.generation_config(folder),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # `check` names the file
            **kwargs,
        )
    except Exception:
        if not loader.started:
            architecture.check_buildable(folder, model_class, config)
        raise
    loader.check(model, report, resize)
    loader.fill(model)
    if getattr(config, "use_mtp", False) and model.can_generate():  # MiniMax's is about training, and not `generate`'s
        model.generation_config.use_mtp = None
    model.name_or_path = model.config.name_or_path = folder.name
    model._loaded_from = str(folder.path.absolute())  # its processors are saved with it
    with contextlib.suppress(FileNotFoundError):  # offline, a model loads without them
        contents.fetch_companions(folder)
    return model


def require_libraries() -> None:
    for name in ("transformers", "safetensors", "huggingface_hub"):
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"checkpoints need {name}: install aiter_go with its extra, as aiter_go[models]")


def _choose_dtype(wanted: Any, stored: Any, recipe: makers.Recipe | None) -> torch.dtype:
    if wanted in (None, "auto"):
        # fp32 activations get no tensor cores, so they are kept only where someone has saved a packed model so.
        if stored in (FLOATS if recipe else FLOATS[:2]):
            return stored
        return recipe.maker.dtype if recipe else torch.bfloat16
    dtype = getattr(torch, wanted, wanted) if isinstance(wanted, str) else wanted
    if dtype not in FLOATS:
        raise ValueError(f"dtype is {wanted!r}, expected bfloat16, float16 or float32")
    return dtype
