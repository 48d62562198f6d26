"""Questions about the CUDA plans of a layer, and compiling them ahead."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from aiter_go import _invariance
from aiter_go._experts import Activation, ExpertWeights, as_activation
from aiter_go._formats import FORMATS, Format
from aiter_go._formats.packed import as_bytes
from aiter_go._native import call

_T = TypeVar("_T")

# The values are those of the Go package quant.
_DTYPES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_PRECISIONS = {"exact": 0, "fp8": 1, "int8": 2}
_FUNCTIONS = {name: i for i, name in enumerate(("none", "silu", "gelu", "gelu_tanh", "clamped_swiglu", "relu2"))}
_PAIRINGS = {"halves": 0, "runs16": 1, "alternate": 2}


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


def _dtype(name: str, dtype: torch.dtype | None) -> int:
    return 0 if dtype is None else _DTYPES[_one_of(name, dtype, _DTYPES)]


def dense_layer(
    n: int,
    k: int,
    *,
    format: str = "mxfp4",
    activations: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    shuffled: bool | None = None,
    group_size: int = 128,
    precision: str = "exact",
    bias: bool | torch.dtype = False,
    activation: Activation | str | None = None,
    row_global_scales: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> dict[str, Any]:
    """The fields of Go's cuda.Layer."""
    spec, gate = FORMATS[_one_of("format", format, tuple(FORMATS))], as_activation(activation)
    kinds = spec.activation_kinds if gate.function == "none" else ("float",)
    activations = _one_of("activations", kinds[0] if activations is None else activations, kinds)
    shuffled = spec.shuffled_by_default if shuffled is None else shuffled and spec.can_shuffle
    _size("group_size", group_size)
    return {
        "N": _size("n", n, 16 if shuffled else spec.word),
        "K": _size("k", k, 32 if shuffled else spec.k_multiple or group_size),
        "Format": spec.number,
        "Group": group_size,
        "Shuffled": bool(shuffled),
        "DType": _DTYPES[_one_of("dtype", dtype, spec.dtypes)],
        "ScaleType": _dtype("scale_dtype", scale_dtype),
        "PackedX": activations == "packed",
        "QuantizeX": activations == "quantize",
        "BiasType": _dtype("bias", bias if isinstance(bias, torch.dtype) else dtype if bias else None),
        "Precision": _PRECISIONS[_one_of("precision", precision, _PRECISIONS)],
        "RowGlobals": bool(row_global_scales),
        "BatchInvariant": _invariance.is_on(),
        "Gate": {
            "Activation": _FUNCTIONS[_one_of("activation.function", gate.function, _FUNCTIONS)],
            "Pairing": _PAIRINGS[_one_of("activation.pairing", gate.pairing, _PAIRINGS)],
        },
    }


def _format_of(weights: ExpertWeights) -> Format:
    for spec in FORMATS.values():
        if as_bytes(weights.scale).dtype in spec.shapes(0, 0, 1)["scales"][1]:
            return spec
    raise TypeError(f"up.scale has dtype {weights.scale.dtype}, expected that of a format's scales")


def experts_layer(
    up: ExpertWeights,
    down: ExpertWeights,
    top_k: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    activation: Activation | str | None = "silu",
    quantize_activations: bool = False,
    weigh_input: bool = False,
    global_experts: int | None = None,
    precision: str = "exact",
) -> dict[str, Any]:
    spec, count = _format_of(up), len(up.q)
    n, k, block = spec.sizes(up.q[0], up.scale[0])
    options: dict[str, Any] = {} if spec.block else {"group_size": block, "scale_dtype": up.scale.dtype}
    layer = dense_layer(
        n,
        k,
        format=spec.name,
        activations="float",
        dtype=dtype,
        shuffled=up.shuffled,
        precision=precision,
        bias=up.bias is not None and up.bias.dtype,
        activation=activation,
        row_global_scales=up.global_scale is not None and up.global_scale.numel() > count,
        **options,
    )
    return layer | {
        "PerToken": _size("top_k", top_k),
        "Experts": count,
        "AllExperts": count if global_experts is None else _size("global_experts", global_experts),
        "Masked": global_experts is not None,
        "QuantizeX": bool(quantize_activations),
        "WeighFirst": bool(weigh_input),
        "DownBiasType": _dtype("down.bias.dtype", None if down.bias is None else down.bias.dtype),
        "DownGroup": 0 if spec.block else spec.sizes(down.q[0], down.scale[0])[2],
    }


def _ordinal(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def compile_layer(layer: dict[str, Any], max_m: int, device: torch.device | str, plan: str = "") -> int:
    """`plan` is as for `forced`, for this call alone."""
    _size("max_m", max_m)
    device = torch.device(device)
    if _one_of("the type of device", device.type, ("cpu", "cuda")) == "cpu":
        return 0
    return int(call("precompile", _ordinal(device), json.dumps(layer | {"Override": plan}), max_m))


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
    bias: bool | torch.dtype = False,
    device: torch.device | str = "cuda",
    activation: Activation | str | None = None,
    row_global_scales: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> int:
    """Compiles, in parallel, the GEMM kernels that a layer of weights [n, k] needs for 1 to `max_m` rows.

    `format` is "mxfp4", "nvfp4" or "awq". `activations` is "quantize" (gemm_a16wfp4; the default for MXFP4),
    "packed" (gemm_a4w4) or "float" (weight-only; the default otherwise). `shuffled` defaults to True for MXFP4 alone.
    `bias` says that the calls add one, of `dtype` or of the dtype given. `activation` is that of the calls,
    `row_global_scales` says that their `global_scale` is [n], and `scale_dtype` is that of AWQ's scales if not `dtype`.
    Returns the number of kernels, which is 0 on the CPU.
    """
    layer = dense_layer(
        n,
        k,
        format=format,
        activations=activations,
        dtype=dtype,
        shuffled=shuffled,
        group_size=group_size,
        precision=precision,
        bias=bias,
        activation=activation,
        row_global_scales=row_global_scales,
        scale_dtype=scale_dtype,
    )
    return compile_layer(layer, max_m, device)


def precompile_experts(
    up: ExpertWeights,
    down: ExpertWeights,
    top_k: int,
    *,
    max_m: int = 8192,
    dtype: torch.dtype = torch.bfloat16,
    activation: Activation | str | None = "silu",
    quantize_activations: bool = False,
    weigh_input: bool = False,
    global_experts: int | None = None,
    precision: str = "exact",
) -> int:
    """Compiles, in parallel, the kernels that `fused_experts` needs for 1 to `max_m` tokens with `top_k` slots each.

    The options are those of the calls to come. `global_experts` is the length of their `expert_map` or `expert_mask`.
    Returns the number of kernels, which is 0 on the CPU.
    """
    layer = experts_layer(
        up,
        down,
        top_k,
        dtype=dtype,
        activation=activation,
        quantize_activations=quantize_activations,
        weigh_input=weigh_input,
        global_experts=global_experts,
        precision=precision,
    )
    return compile_layer(layer, max_m, up.q.device)


def describe_layer(layer: dict[str, Any], m: int, device: torch.device | str = "cuda") -> str:
    """The plan of one call, in words."""
    device = torch.device(device)
    return "cpu" if device.type == "cpu" else call("describe_plan", _ordinal(device), json.dumps(layer), _size("m", m))


def describe(m: int, n: int, k: int, *, device: torch.device | str = "cuda", **options: Any) -> str:
    """That of a dense product, with the options of `precompile`."""
    return describe_layer(dense_layer(n, k, **options), m, device)


def tilings() -> list[str]:
    """All that the planner chooses from."""
    return call("tilings").splitlines()


@contextmanager
def forced(plan: str) -> Iterator[None]:
    """Overrules the planner in the whole process, with one of `tilings()` or a card such as "sm_86".

    The two products of experts may have a tiling each, with " | " between them.
    """
    call("force_plan", plan)
    try:
        yield
    finally:
        call("force_plan", "")


def read(first: torch.Tensor, second: torch.Tensor | None = None) -> None:
    """Launches a kernel that only reads these contiguous CUDA tensors."""
    call("read", *(t.view(-1).view(torch.uint8) for t in (first, second) if t is not None))
