"""Questions about the CUDA plans of a layer, and compiling them ahead."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from aiter_go._native import call

_T = TypeVar("_T")

# The values are those of the Go package quant.
_FORMATS = {"mxfp4": 1, "nvfp4": 2, "awq": 3}
_DTYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_PRECISIONS = {"exact": 0, "fp8": 1}
_ACTIVATIONS = {"mxfp4": ("float", "quantize", "packed"), "nvfp4": ("float", "packed"), "awq": ("float",)}


def _one_of(name: str, value: _T, choices: dict[_T, int] | tuple[_T, ...]) -> _T:
    if value not in tuple(choices):
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")
    return value


def _size(name: str, value: int, multiple: int = 1) -> int:
    if not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}, expected an int")
    if not 0 < value < 2**31 or value % multiple:
        raise ValueError(f"{name} is {value}, expected a positive multiple of {multiple} below 2**31")
    return value


def _layer(
    n: int,
    k: int,
    *,
    format: str = "mxfp4",
    activations: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    shuffled: bool | None = None,
    group_size: int = 128,
    precision: str = "exact",
    bias: bool = False,
) -> str:
    _one_of("format", format, _FORMATS)
    if activations is None:
        activations = "quantize" if format == "mxfp4" else "float"
    shuffled = format == "mxfp4" if shuffled is None else shuffled and format != "awq"
    k_multiple = {"mxfp4": 2, "nvfp4": 16, "awq": _size("group_size", group_size)}[format]
    return json.dumps(
        {
            "N": _size("n", n, 16 if shuffled else 8 if format == "awq" else 1),
            "K": _size("k", k, 32 if shuffled else k_multiple),
            "Format": _FORMATS[format],
            "Group": group_size,
            "Shuffled": bool(shuffled),
            "DType": _DTYPES[_one_of("dtype", dtype, tuple(_DTYPES)[: 2 if format == "awq" else 3])],
            "PackedX": _one_of("activations", activations, _ACTIVATIONS[format]) == "packed",
            "QuantizeX": activations == "quantize",
            "Bias": bool(bias),
            "Precision": _PRECISIONS[_one_of("precision", precision, _PRECISIONS)],
        }
    )


def _ordinal(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def precompile(
    n: int,
    k: int,
    *,
    max_m: int = 8192,
    format: str = "mxfp4",
    activations: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    shuffled: bool | None = None,
    group_size: int = 128,
    precision: str = "exact",
    bias: bool = False,
    device: torch.device | str = "cuda",
) -> int:
    """Compiles, in parallel, the GEMM kernels that a layer of weights [n, k] needs for 1 to `max_m` rows.

    `format` is "mxfp4", "nvfp4" or "awq". `activations` is "quantize" (gemm_a16wfp4; the default for MXFP4),
    "packed" (gemm_a4w4) or "float" (weight-only; the default otherwise). `shuffled` defaults to True for MXFP4 alone.
    `bias` says that the calls add one of `dtype`. Returns the number of kernels, which is 0 on the CPU.
    """
    layer = _layer(
        n,
        k,
        format=format,
        activations=activations,
        dtype=dtype,
        shuffled=shuffled,
        group_size=group_size,
        precision=precision,
        bias=bias,
    )
    _size("max_m", max_m)
    device = torch.device(device)
    if _one_of("the type of device", device.type, ("cpu", "cuda")) == "cpu":
        return 0
    return int(call("precompile", _ordinal(device), layer, max_m))


def describe(m: int, n: int, k: int, *, device: torch.device | str = "cuda", **options: object) -> str:
    """The plan of one call, in words. The options are those of `precompile`."""
    device = torch.device(device)
    layer = _layer(n, k, **options)  # type: ignore[arg-type]
    return "cpu" if device.type == "cpu" else call("describe_plan", _ordinal(device), layer, _size("m", m))


def tilings() -> list[str]:
    """All that the planner chooses from."""
    return call("tilings").splitlines()


@contextmanager
def forced(plan: str) -> Iterator[None]:
    """Overrules the planner in the whole process, with one of `tilings()` or a card such as "sm_86"."""
    call("force_plan", plan)
    try:
        yield
    finally:
        call("force_plan", "")


def read(first: torch.Tensor, second: torch.Tensor | None = None) -> None:
    """Launches a kernel that only reads these contiguous CUDA tensors."""
    call("read", *(t.view(-1).view(torch.uint8) for t in (first, second) if t is not None))
