"""Replaces a model's layers by packed ones."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from aiter_go._formats import Packed
from aiter_go._messages import progress
from aiter_go._nn import mixtures, ties
from aiter_go._nn.float_experts import is_float_experts
from aiter_go._nn.linear import QuantizedLinear, float_weight
from aiter_go._quantize import nearest
from aiter_go._quantize.plan import Plan

# Yields the weights of each layer of the plan, by name, in any order. That layer is replaced before the method goes on.
Method = Callable[[nn.Module, Plan], Iterator[tuple[str, Packed]]]


def apply(model: nn.Module, plan: Plan, verbose: bool, method: Method = nearest.quantize) -> None:
    """Holds on to no float layer, so that each is freed as soon as it is replaced."""
    with _experts_apart(model, plan) as untouched:
        if any(float_weight(model.get_submodule(name)).is_meta for name in plan.layers):
            raise ValueError("model has weights on the meta device, expected real ones: load them, without offloading")
        for name, packed in progress(
            method(model, plan), "Quantizing", verbose and bool(plan.layers), len(plan.layers)
        ):
            untouched.pop(name.rsplit(".", 2)[0], None)
            layer = QuantizedLinear._in_place_of(model.get_submodule(name), packed.scheme)
            layer._store(packed)
            for alias in plan.layers[name]:
                model.set_submodule(alias, layer)
            if name in plan.tied_heads:
                ties.release(model, name)
    mixtures.stack_all(model)


@contextlib.contextmanager
def _experts_apart(model: nn.Module, plan: Plan) -> Iterator[dict[str, nn.Module]]:
    """Yields the float modules that were taken apart. Those that are left in it are put back, as after an error."""
    untouched = {
        name: model.get_submodule(name) for name in plan.mixtures if is_float_experts(model.get_submodule(name))
    }
    try:
        for name in untouched:
            mixtures.take_apart(model, name, plan.mixtures[name])
        yield untouched
    finally:
        for name, floats in untouched.items():
            mixtures.put_back(model, name, floats)
