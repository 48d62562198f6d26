"""The drop-in for nn.Linear."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._formats import FLOATS, KernelLayout, Packed, Scheme
from aiter_go._formats.base import INPUT_STEPS, ROLES
from aiter_go._formats.packed import as_bytes, check_tensor
from aiter_go._formats.scheme import find_format
from aiter_go._nn.weight import DecodedWeight

_SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32}


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_plain_linear(module: Any) -> bool:
    """Whether it computes `x @ W.T + bias` and holds nothing else, so that a packed layer can take its place."""
    kind = type(module)
    if not isinstance(module, nn.Module):
        return False
    if is_conv1d(module) or (kind.__name__ == "FalconLinear" and kind.__module__.startswith("transformers.")):
        return True
    # nn.MultiheadAttention reads its output layer's weight and never calls the layer.
    called = kind is not nn.modules.linear.NonDynamicallyQuantizableLinear
    return called and kind.forward is nn.Linear.forward and module.state_dict().keys() - {"bias"} == {"weight"}


def float_weight(module: Any) -> Tensor:
    """The weight [N, K] of an nn.Linear or a Conv1D."""
    return module.weight.detach().T if is_conv1d(module) else module.weight.detach()


@contextlib.contextmanager
def scales_as_integers(buffers: dict[str, Any]) -> Iterator[None]:
    """Shows the float buffers to `.to(dtype)` as integers, which it leaves alone."""
    floats = {
        name: tensor.dtype for name, tensor in buffers.items() if tensor is not None and tensor.is_floating_point()
    }
    buffers.update({name: buffers[name].view(_SAME_SIZE_INTEGER[dtype.itemsize]) for name, dtype in floats.items()})
    try:
        yield
    finally:
        buffers.update({name: buffers[name].view(dtype) for name, dtype in floats.items()})


def take_on(layer: Any, state_dict: Any, prefix: str) -> None:
    """Readies a layer for what depends on the data: which optional tensors there are, and the block scales' dtype."""
    if (scales := state_dict.get(prefix + "scales")) is None:
        return
    scheme, buffers = layer._scheme, layer._buffers
    if scales.dtype in scheme.spec.held_shapes(layer._layout)["scales"][1]:
        layer.scales = layer.scales.to(scales.dtype)
    for role in scheme.spec.optional:
        present = prefix + role in state_dict and (scheme.activations or role != "input_scale")
        buffers[role] = layer.codes.new_ones((), dtype=torch.float32) if present else None
    for role in INPUT_STEPS:
        step = state_dict.get(prefix + role)
        buffers[role] = None if step is None else layer.codes.new_ones(layer.in_features, dtype=step.dtype)


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` that holds its weights in 4 bits only: `format` is "mxfp4", "nvfp4" or "awq".

    With `activations`, inputs are rounded to the same format (W4A4). `group_size` is AWQ's. The constructor gives
    weights of zero, for `load_state_dict` to fill; `from_linear` quantizes a layer, and `from_codes` takes given codes.
    """

    codes: Tensor
    scales: Tensor
    _buffers: dict[str, Any]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "mxfp4",
        activations: bool = False,
        group_size: int = 128,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate the float weight
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 0:
                raise ValueError(f"{name} is {size!r}, expected an int of at least 0")
        self.in_features, self.out_features = in_features, out_features
        self._scheme = scheme = Scheme(format, activations, group_size)
        self._dtype = dtype = dtype or torch.get_default_dtype()
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype}, expected bfloat16, float16 or float32")
        self._was_conv1d = False
        self._layout = KernelLayout(scheme, out_features, in_features)
        held = self._layout.empty(dtype, device)
        for role in ROLES:
            self.register_buffer(role, held.get(role))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_linear(
        cls, linear: nn.Module, format: str = "mxfp4", *, activations: bool = False, group_size: int = 128
    ) -> "QuantizedLinear":
        """Rounds the weights of an `nn.Linear` or GPT-2's `Conv1D` to nearest. The two layers share the bias."""
        if isinstance(linear, QuantizedLinear) or not (isinstance(linear, nn.Linear) or is_conv1d(linear)):
            raise TypeError(f"linear is a {type(linear).__name__}, expected an nn.Linear or GPT-2's Conv1D")
        layer = cls._in_place_of(linear, Scheme(format, activations, group_size))
        layer._store(Packed.nearest(float_weight(linear), layer._scheme))
        return layer

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        format: str = "mxfp4",
        *,
        zeros: Tensor | None = None,
        global_scale: Tensor | None = None,
        input_scale: Tensor | None = None,
        bias: Tensor | None = None,
        activations: bool = False,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedLinear":
        """A layer with a copy of weights as `quantize`, `quantize_nvfp4` or `quantize_awq` returns them, unshuffled.

        `input_scale` is the global scale of NVFP4 W4A4's activations. `dtype` is by default that of `bias`, or torch's.
        """
        roles = {"codes": codes, "scales": scales, "zeros": zeros, "global_scale": global_scale}
        packed, n, k = _given(format, activations, roles | {"input_scale": input_scale})
        dtype = dtype or (bias.dtype if isinstance(bias, Tensor) else torch.get_default_dtype())
        if bias is not None:
            check_tensor("bias", _tensor("bias", bias), (n,), FLOATS, f"weights [{n}, {k}]")
            bias = nn.Parameter(bias.detach().to(codes.device, dtype, copy=True))
        layer = cls._empty(packed.scheme, n, k, bias, dtype)
        layer._store(packed)
        return layer

    @classmethod
    def _empty(cls, scheme: Scheme, n: int, k: int, bias: Any, dtype: torch.dtype) -> "QuantizedLinear":
        """A layer that takes no memory until `_store` fills it."""
        layer = cls(k, n, False, "meta", dtype, **vars(scheme))
        layer.bias = bias
        return layer

    @classmethod
    def _in_place_of(cls, linear: Any, scheme: Scheme) -> "QuantizedLinear":
        n, k = float_weight(linear).shape
        layer = cls._empty(scheme, n, k, linear.bias, linear.weight.dtype)
        layer._was_conv1d = is_conv1d(linear)
        return layer.train(linear.training)

    def _store(self, packed: Packed) -> None:
        """Copies the weights, on the device where they are."""
        self._buffers.update(self._layout.arrange(packed, self._dtype))

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._buffers.items() if tensor is not None}

    def _packed(self) -> Packed:
        """Undoes `_store`."""
        return self._layout.restore(self._buffers)

    @property
    def format(self) -> str:
        return self._scheme.format

    @property
    def activations(self) -> bool:
        return self._scheme.activations

    @property
    def precision(self) -> str:
        """As for `weight_only_gemm`. It may be set at any time, and is no part of the state dict."""
        return self._layout.precision

    @precision.setter
    def precision(self, precision: str) -> None:
        self._layout = self._layout.with_precision(precision)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Read-only, and decoded each time that it is computed with."""
        return self.dequantize() if torch.compiler.is_compiling() else DecodedWeight(self, self._dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights [out_features, in_features] as numbers, by default in the layer's dtype."""
        return self._layout.decode(self._buffers, dtype or self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype is torch.float32 and not input.is_meta and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        # The dicts are read directly because nn.Module.__getattr__ costs as much as the rest of this method.
        return self._layout.product(input, self._buffers, self._parameters["bias"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        self._dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        with scales_as_integers(self._buffers):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            destination.update({prefix + role: tensor for role, tensor in self._copies_of_columns().items()})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_buffers": self._buffers | self._copies_of_columns()}

    def _copies_of_columns(self) -> dict[str, Tensor]:
        """`optimize` makes AWQ's tensors columns of wider ones, which safetensors refuses and pickle pads."""
        return {role: tensor.contiguous() for role, tensor in self._tensors().items() if not tensor.is_contiguous()}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        take_on(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_layout" not in state:  # pickled by 0.1.0
            self._layout = KernelLayout(self._scheme, self.out_features, self.in_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._scheme}" + f", precision={self.precision}" * (self.precision != "exact")


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a tensor")
    return value


def _given(format: str, activations: bool, roles: dict[str, Tensor | None]) -> tuple[Packed, int, int]:
    """Checks the arguments of `from_codes`, and finds N and K."""
    codes, scales = (_tensor(role, roles[role]) for role in ("codes", "scales"))
    if codes.dim() != 2 or scales.dim() != 2:
        raise ValueError(
            f"codes and scales have shapes {list(codes.shape)} and {list(scales.shape)}, expected matrices"
        )
    n, k, block = find_format(format).sizes(codes, scales)
    scheme = Scheme(format, activations, block)
    shapes, tensors = scheme.shapes(n, k), {}
    if scheme.needs_input_scale and roles["input_scale"] is not None:
        shapes["input_scale"] = (), (torch.float32,)
    for role, value in roles.items():
        if role in shapes:
            tensor = as_bytes(_tensor(role, value).detach())
            check_tensor(role, tensor, *shapes[role], f"{scheme} [{n}, {k}]")
            tensors[role] = tensor.reshape(shapes[role][0])
        elif value is not None:
            raise ValueError(f"{role} was given, expected None: a layer in {scheme} has none")
    return Packed(scheme, tensors).to(codes.device), n, k
