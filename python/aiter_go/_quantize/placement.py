"""Lends a block of a model to the device that works on it, without changing the model."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_HALVES = (torch.bfloat16, torch.float16)

Members = dict[tuple[Any, str], Any]  # values, by their owner and their name there


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        return Call(_map(change, self.args), {name: _map(change, value) for name, value in self.kwargs.items()})


def _map(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Leaves dicts and other objects alone: blocks may share state through them."""
    if isinstance(value, Tensor):
        return change(value)
    return type(value)(_map(change, item) for item in value) if type(value) in (tuple, list) else value


def tensors_of(model: nn.Module) -> Members:
    tables = ((module, table) for module in model.modules() for table in (module._parameters, module._buffers))
    return {(module, name): x for module, table in tables for name, x in table.items() if x is not None}


@contextlib.contextmanager
def substituted(members: Mapping[tuple[Any, str], Any]) -> Iterator[None]:
    """Gives modules other parameters, buffers, children or attributes for a while. The originals are not touched."""

    def table_of(owner: Any, name: str) -> Any:
        tables = (vars(owner).get(kind, ()) for kind in ("_parameters", "_buffers", "_modules"))
        return next((table for table in tables if name in table), vars(owner))

    places = [(table_of(owner, name), name, value) for (owner, name), value in members.items()]
    originals = [(table, name, table[name]) for table, name, _ in places]
    try:
        for table, name, value in places:
            table[name] = value
        yield
    finally:
        for table, name, value in originals:
            table[name] = value


class Placement:
    """A block on `device`, or where it lies if that is None.

    A 16-bit block computes in fp32 on the CPU, as many processors are slow at 16-bit products, and in bf16 elsewhere,
    as fp16 has too little range for the trials of `find_folds`.
    """

    def __init__(self, block: nn.Module, device: torch.device | None) -> None:
        self.block, self.device, self.home = block, device, next(block.parameters()).device
        self.half = next((x.dtype for x in block.parameters() if x.dtype in _HALVES), None)
        self.dtype = torch.float32 if (device or self.home).type == "cpu" else torch.bfloat16
        self.given = self.half  # the dtype that the model passes from block to block

    def tensors(self) -> Members:
        """For `substituted`. The scales of layers that are packed already keep their dtype."""
        return {
            (module, name): x.to(self.device or x.device) if _is_packed(module, name) else self._placed(x)
            for (module, name), x in tensors_of(self.block).items()
        }

    def arguments(self, call: Call) -> Call:
        floats = (x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point())
        self.given = next((x.dtype for x in floats), self.half)
        return call.map(self._placed)

    def results(self, output: Any) -> Any:
        def returned(x: Tensor) -> Tensor:
            dtype = self.given if self.half and x.dtype == self.dtype else x.dtype
            return x.to(self.home if self.device else x.device, dtype)

        return _map(returned, output)

    def _placed(self, x: Tensor) -> Tensor:
        return x.to(self.device or x.device, self.dtype if self.half and x.dtype in _HALVES else x.dtype)


def _is_packed(module: nn.Module, name: str) -> bool:
    return name in module._buffers and type(module).__module__.startswith("aiter_go.")
