"""Brings arguments to the Python types of an operator's schema. Go checks everything else."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from aiter_go import _native
from aiter_go._torch_private import without_dispatch_modes, without_torch_function

_RESULT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NEVER_RENAMED = ("bias", "global_scale")


def _refuse(name: str, value: object, expected: str) -> TypeError:
    return TypeError(f"{name} is {'None' if value is None else f'of type {type(value).__name__}'}, expected {expected}")


def _from_dlpack(name: str, array: Any) -> Tensor:
    # torch aborts the process on a negative stride, and old NumPy refuses to export a read-only array.
    backwards = any(stride < 0 for stride in getattr(array, "strides", None) or ())
    try:
        try:
            return torch.from_dlpack(array.copy() if backwards else array)
        except BufferError:
            return torch.from_dlpack(array.copy())
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise _refuse(name, array, f"a tensor, or an array that DLPack can pass ({error})") from None


def as_tensor(name: str, value: Any) -> Tensor:
    """Returns a dense tensor on a device that we serve. Another library's array is viewed through DLPack."""
    if not isinstance(value, Tensor):
        if not hasattr(value, "__dlpack__"):
            raise _refuse(name, value, "a tensor")
        value = _from_dlpack(name, value)
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a {'nested' if value.is_nested else value.layout} tensor, expected a dense one")
    if value.is_quantized or str(value.dtype).startswith("torch.bits"):
        raise TypeError(f"{name} has dtype {value.dtype}, expected one of torch's ordinary number types")
    kind = "ROCm" if value.device.type == "cuda" and torch.version.hip else value.device.type
    if kind not in ("cpu", "cuda", "meta"):
        raise ValueError(
            f"{name} is on device {kind}, which aiter_go does not support: expected the CPU or an NVIDIA GPU"
        )
    return value


def _adopt(kind: str, name: str, value: Any) -> Any:
    if value is None and kind.endswith("?"):
        return None
    match kind.removesuffix("?"):
        case "Tensor":
            return as_tensor(name, value)
        case "Tensor(a!)" if isinstance(value, Tensor):
            return as_tensor(name, value)
        case "Tensor(a!)":  # it might be immutable, or be copied on the way
            raise _refuse(name, value, "a torch tensor (torch.from_dlpack makes one)")
        case "ScalarType" if not isinstance(value, torch.dtype) or value not in _RESULT_DTYPES:
            raise TypeError(f"{name} is {value!r}, expected torch.bfloat16, torch.float16 or torch.float32")
        case "float" if not isinstance(value, torch.SymFloat):
            if not isinstance(value, numbers.Real):
                raise _refuse(name, value, "a float")
            return float(value)
        case "int" | "SymInt" if not isinstance(value, torch.SymInt):
            if not isinstance(value, numbers.Integral):
                raise _refuse(name, value, "an int")
            if abs(value := operator.index(value)) >= 2**31:
                raise ValueError(f"{name} is {value}, expected less than 2^31 in magnitude")
        case "str" if not isinstance(value, str):
            raise _refuse(name, value, "a str")
    return value


class Signature:
    """An operator's parameters, each with its type in torch's schemas, and how a call is announced to Go."""

    def __init__(self, parameters: Mapping[str, str], for_go: str) -> None:
        self.names, self.kinds, self.for_go = list(parameters), list(parameters.values()), for_go
        self._renamable = [name for name, kind in parameters.items() if "Tensor" in kind and name not in _NEVER_RENAMED]

    def callers_names(self, args: Sequence[Any]) -> list[str]:
        """A first parameter `names` says what the caller calls the tensors."""
        if self.names[0] != "names":
            return self.names
        renamed = dict(zip(self._renamable, args[0].split(), strict=False))
        return [renamed.get(name, name) for name in self.names]

    def adopt(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the arguments as the dispatcher takes them, all on one device."""
        names = self.callers_names(args)
        adopted = tuple(map(_adopt, self.kinds, names, args))
        places = [(name, arg.device) for name, arg in zip(names, adopted, strict=True) if isinstance(arg, Tensor)]
        for name, device in places[1:]:
            if device != places[0][1]:
                raise ValueError(f"{name} is on device {device}, expected {places[0][1]} like {places[0][0]}")
        return adopted

    def check(self, args: Sequence[Any]) -> None:
        """Makes Go's checks of dtypes and shapes, also for tensors that have no memory."""
        args = self.adopt(args)
        try:
            with without_dispatch_modes(), without_torch_function():
                stand_ins = tuple(map(_stand_in, args))
        except _UnknownSize:
            return  # the call itself will be checked
        _native.check(self.for_go, stand_ins)


class _UnknownSize(Exception):
    """A size that depends on data, while a program is traced."""


def _stand_in(value: Any) -> Any:
    """A symbolic size is checked at its example value, so that the check adds no guard to a compiled program."""
    if isinstance(value, Tensor):
        shape = [_stand_in(size) for size in value.shape]
        return torch.empty_strided(shape, [0] * len(shape), dtype=value.dtype, device="cpu")
    if isinstance(value, torch.SymInt | torch.SymFloat):
        if value.node.hint is None:
            raise _UnknownSize
        return value.node.hint
    return value
