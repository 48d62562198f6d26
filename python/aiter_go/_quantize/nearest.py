"""The simplest method: each weight is rounded to nearest."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from aiter_go._formats import Packed, nvfp4
from aiter_go._formats.base import INPUT_STEPS, largest_magnitude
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


def round_again(old: Sequence[Packed], weights: Sequence[Tensor]) -> list[Packed]:
    """Packs the changed fp32 weights of layers that are served as one, as their `old` ones were.

    A global scale stays unless they have outgrown it, so a weight that has not changed keeps its value.
    """
    weights = [_as_stored(before, weight) for before, weight in zip(old, weights, strict=True)]
    largest = max(finite("the changed weight", largest_magnitude(weight)) for weight in weights)
    results = []
    for before, weight in zip(old, weights, strict=True):
        scales, overall = before.tensors["scales"], before.tensors.get("global_scale")
        covered = largest if overall is None else max(largest, nvfp4.RANGE * overall.item())
        packed = Packed.nearest(weight.bfloat16() if scales.dtype is torch.bfloat16 else weight, before.scheme, covered)
        kept = {role: tensor for role, tensor in before.tensors.items() if role in ("input_scale", *INPUT_STEPS)}
        results.append(Packed(before.scheme, packed.tensors | kept))
    return results


def _as_stored(packed: Packed, weight: Tensor) -> Tensor:
    """Takes out the steps before the product, which `decode` folds in."""
    if (factors := packed.tensors.get("input_factors")) is not None:
        weight = weight / factors.where(factors != 0, 1)
    return weight if (order := packed.tensors.get("input_order")) is None else weight[:, order]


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
