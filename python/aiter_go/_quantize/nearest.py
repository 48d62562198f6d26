"""The simplest method: each weight is rounded to nearest."""

import math
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from aiter_go._formats import Packed
from aiter_go._formats.base import largest_magnitude
from aiter_go._nn.linear import float_weight
from aiter_go._quantize.plan import Plan

# vLLM joins these siblings into one layer with one NVFP4 global scale.
_JOINED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("key_proj", "value_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("wq_a", "wkv", "wgate"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
)


def quantize(model: nn.Module, plan: Plan) -> Iterator[tuple[str, Packed]]:
    def weight(name: str) -> Tensor:
        return float_weight(model.get_submodule(name))

    largest = measure(plan.layers, weight)  # also refuses NaN, before anything has changed
    for name in plan.layers:
        yield name, Packed.nearest(weight(name), plan.scheme, largest[name])


def _shared(largest: dict[str, float]) -> dict[str, float]:
    """Gives layers that are served as one the largest of their magnitudes."""

    def joined(name: str) -> list[str]:
        leaf = name.rpartition(".")[2]
        return [name.removesuffix(leaf) + other for leaves in _JOINED if leaf in leaves for other in leaves]

    return {name: max(largest.get(other, 0.0) for other in [name, *joined(name)]) for name in largest}


def finite(what: str, largest: float) -> float:
    if not math.isfinite(largest):
        raise ValueError(f"{what} holds {largest}, expected finite numbers")
    return largest


def measure(names: Iterable[str], weight: Callable[[str], Tensor]) -> dict[str, float]:
    """The magnitude that each layer's NVFP4 global scale must cover."""
    return _shared({name: finite(f"{name}.weight", largest_magnitude(weight(name))) for name in names})
