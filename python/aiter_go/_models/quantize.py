"""Quantizes a model that is in memory."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from aiter_go._formats.scheme import find_format
from aiter_go._integrations import diffusers
from aiter_go._quantize.calibrate import fix_input_scales
from aiter_go._quantize.calibrated import Calibration
from aiter_go._quantize.plan import choose

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str = "mxfp4",
    *,
    activations: bool = False,
    skip: str | Iterable[str] = (),
    head: bool = False,
    group_size: int | None = None,
    method: str = "nearest",
    data: Any = None,
    device: torch.device | str | None = None,
    calibrate: Callable[[Model], Any] | None = None,
    verbose: bool = True,
) -> Model:
    """Replaces each `nn.Linear` and GPT-2 `Conv1D` of `model` by a `QuantizedLinear`, in place, and returns `model`.

    The experts of a transformers model are packed too.
    `format` is "mxfp4", "nvfp4" or "awq" (int4 in its layout); `activations` makes the first two W4A4.
    `skip` holds glob patterns for a layer's or a parent's name, from any dot on. A transformers model's output layer
    and task heads are converted only with `head`, which leaves an embedding that was tied to it in floats. Routers and
    other tied weights never are.
    AWQ's `group_size` is by default the largest of 128, 64 and 32 that divides every layer's input. For NVFP4 W4A4,
    `calibrate(model)` runs typical inputs, which fix the input scales; without it each call finds its own, and the
    model cannot be saved. `verbose` prints progress and a summary.

    `method` is "nearest", or one that loses less: "search" or "gptq". They run the model on `data`: text, or batches of
    its inputs. Without it, a causal language model writes its own. They also fix the input scales, and work block by
    block on `device`, by default where each block lies. The model stays where it is.
    """
    if calibrate is not None and not (callable(calibrate) and activations and find_format(format).calibrated):
        raise ValueError("calibrate was given, expected a function, and only with format='nvfp4' and activations=True")
    if device is not None and method == "nearest":
        raise ValueError("device was given, expected None: method 'nearest' rounds each layer where it lies")
    calibration = Calibration(method, data, None if device is None else torch.device(device), tokenizer_of)
    plan = choose(model, format, activations, skip, head, group_size)
    if "transformers.modeling_utils" in sys.modules:
        from aiter_go._integrations.transformers import quantizer

        quantizer.attach(model)
    if library := sys.modules.get("diffusers.models.modeling_utils"):
        diffusers.refuse_saving(library.ModelMixin)
    notes = calibration.apply(model, plan, verbose)
    if calibrate is not None:
        fix_input_scales(model, calibrate)
    if verbose:
        print(plan.summary(model), *notes, sep="\n", file=sys.stderr)
    return model


def tokenizer_of(model: Any) -> Any:
    """From where a transformers model was loaded."""
    if not (name := getattr(model, "name_or_path", None)):
        return None
    from aiter_go._integrations.transformers.calibrating import load_tokenizer

    return load_tokenizer(model, name)
