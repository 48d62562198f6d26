"""Makes a transformers model generate fast."""

import sys
import warnings
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model) -> Model:
    """Makes `model.generate` fast, in place, and returns `model`: a transformers model, or a wrapper such as peft's.

    Layers that read the same input are joined, in 4 bits or in floats, with no second copy of their weights. On a GPU
    the small operations are fused and each token is one CUDA graph. Calls give what they gave before, up to rounding.
    Those that cannot be made faster, such as a beam search, run the ordinary way, with one warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    generator = next((module for module in model.modules() if isinstance(module, mixin)), None)
    if generator is None:
        reason = f"a {type(model).__name__} has no `generate` of transformers, and stays as it is"
        warnings.warn(f"aiter_go.optimize: {reason}", stacklevel=2)
        return model
    from aiter_go._integrations.optimize.model import install

    install(generator)
    return model
