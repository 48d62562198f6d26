"""Chooses the precision of all the packed layers of a model."""

from typing import TypeVar

from torch import nn

from aiter_go._formats.base import check_precision
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.stacked import StackedExperts

Model = TypeVar("Model", bound=nn.Module)


def set_precision(model: Model, precision: str) -> Model:
    """Gives every packed layer of `model` a `precision` of `weight_only_gemm`, in place, and returns `model`."""
    check_precision(precision)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected an nn.Module")
    layers = [module for module in model.modules() if isinstance(module, (QuantizedLinear, StackedExperts))]
    if not layers:
        raise ValueError(f"model is a {type(model).__name__} without packed layers: quantize it first")
    for layer in layers:
        layer.precision = precision
    return model
