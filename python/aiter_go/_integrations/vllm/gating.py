"""Moves the activation of vLLM's gated MLPs into the product before it, which saves a kernel in each block."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from aiter_go._integrations.vllm.linear import AiterGoLinearMethod

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"


class Applied(nn.Module):
    """Takes the place of an activation that the product has applied."""

    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


def offer(model: nn.Module) -> None:
    """Tells each method that could apply an activation, before it has arranged its weights."""
    for mlp in model.modules():
        method = getattr(mlp._modules.get(_GATE_UP), "quant_method", None)
        others = mlp._modules.keys() - {_GATE_UP, _DOWN}
        if isinstance(method, AiterGoLinearMethod) and _DOWN in mlp._modules and len(others) == 1:
            (name,) = others
            if (function := _function(mlp._modules[name])) and _is_a_chain(mlp, name):
                method.gate = function, lambda mlp=mlp, name=name: setattr(mlp, name, Applied())


def _function(activation: Any) -> str | None:
    if type(activation).__name__ == "ActAndMulQuant":  # the wrapper of vLLM's back end for transformers' models
        activation = activation.act
    if type(activation) is GeluAndMul:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return "silu" if type(activation) is SiluAndMul else None


def _is_a_chain(mlp: Any, activation: str) -> bool:
    """Whether the forward only hands each child's result to the next. Falcon-H1's, for one, scales the gate first.

    It runs on objects that allow nothing else.
    """
    x, joined, gated, y = (object() for _ in range(4))

    def step(name: str, expected: object, result: object) -> Callable[..., Any]:
        answers = {expected: (result, None) if getattr(children[name], "return_bias", False) else result}
        return lambda argument, *_: answers[argument]

    children = dict(mlp._modules)
    for name, expected, result in ((_GATE_UP, x, joined), (activation, joined, gated), (_DOWN, gated, y)):
        mlp._modules[name] = step(name, expected, result)
    try:
        return mlp.forward(x) is y
    except Exception:  # whatever it tried to do with them
        return False
    finally:
        mlp._modules.update(children)
