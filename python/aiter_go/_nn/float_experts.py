"""What transformers' modules of float experts have in common. They are known by their attributes, not imported."""

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

# What checkpoints call an expert's layers: those that read its input, then the one that writes its output.
FUSED = ("gate_up_proj", "down_proj")
GATED = ("gate_proj", "up_proj", "down_proj")
UNGATED = ("up_proj", "down_proj")
PROJECTIONS = (FUSED, GATED, ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"), UNGATED)


class Sizes(NamedTuple):
    experts: int
    hidden: int
    inner: int


def is_llama4(module: nn.Module) -> bool:
    """Its experts have an interface of their own, and weigh their input."""
    return type(module).__name__ == "Llama4TextExperts" and type(module).__module__.startswith("transformers.")


def parameter_names(module: nn.Module) -> tuple[str, str]:
    """Of the two stacks of weights. A bias has the suffix `_bias`."""
    return FUSED if getattr(module, "has_gate", True) else UNGATED


def is_float_experts(module: nn.Module) -> bool:
    if not (hasattr(module, "_apply_gate") or is_llama4(module)):
        return False
    weights = [module._parameters.get(name) for name in parameter_names(module)]
    return all(weight is not None and weight.dim() == 3 for weight in weights)


def other_state(module: Any) -> list[str]:
    """What it holds besides weights and biases, and would lose if its layers were run one by one."""
    known = {name + suffix for name in parameter_names(module) for suffix in ("", "_bias")}
    norm = ["a norm"] if getattr(module, "has_post_expert_norm", False) else []
    return [name for name in module.state_dict() if name not in known] or norm


def is_transposed(module: nn.Module) -> bool:
    """Whether its weights are [E, K, N]."""
    return getattr(module, "is_transposed", False) or is_llama4(module)


def is_interleaved(module: nn.Module) -> bool:
    return not getattr(module, "is_concatenated", True)


def sizes(module: Any) -> Sizes:
    count, rows, columns = module.down_proj.shape
    return Sizes(count, columns, rows) if is_transposed(module) else Sizes(count, rows, columns)


def possible_projections(module: nn.Module) -> list[tuple[str, ...]]:
    return [each for each in PROJECTIONS if (each == UNGATED) == (parameter_names(module) == UNGATED)]


def usual_projections(module: nn.Module) -> tuple[str, ...]:
    """The layers that quantizers cut these experts into."""
    return UNGATED if parameter_names(module) == UNGATED else FUSED if is_interleaved(module) else GATED


def cut(module: nn.Module, stack: Tensor, parts: int) -> tuple[Tensor, ...]:
    """Views of the `parts` layers [N, K] in one expert's weights, or of their biases."""
    rows = stack.T if stack.dim() == 2 and is_transposed(module) else stack
    return tuple(rows[part::parts] for part in range(parts)) if is_interleaved(module) else rows.chunk(parts)


def as_layers(module: Any, projections: tuple[str, ...]) -> list[dict[str, nn.Module]]:
    """Each expert as nn.Linear layers that share the memory of `module`."""
    experts: list[dict[str, nn.Module]] = [{} for _ in range(sizes(module).experts)]
    for name, leaves in zip(parameter_names(module), (projections[:-1], projections[-1:]), strict=True):
        weights, biases = getattr(module, name), getattr(module, f"{name}_bias", None)
        for index, layers in enumerate(experts):
            own = [None] * len(leaves) if biases is None else cut(module, biases.detach()[index], len(leaves))
            for leaf, weight, bias in zip(leaves, cut(module, weights.detach()[index], len(leaves)), own, strict=True):
                layers[leaf] = _linear(weight, bias, weights.requires_grad)
    return experts


def _linear(weight: Tensor, bias: Tensor | None, requires_grad: bool) -> nn.Linear:
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)  # nn.Linear's would draw random weights, for tens of thousands of layers
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight, requires_grad)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad))
    return layer


def without_weights(module: nn.Module) -> nn.Module:
    """A copy that keeps only the settings and the activation."""
    shell = copy.copy(module)
    shell._parameters = {}
    return shell


def activate(module: Any, projected: Tensor) -> Tensor:
    """What `module` does between its two products."""
    if is_llama4(module):
        gate, up = projected.chunk(2, -1)
        return up * module.act_fn(gate)
    return module._apply_gate(projected) if getattr(module, "has_gate", True) else module.act_fn(projected)
