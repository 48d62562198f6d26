"""The drop-in for nn.Linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from aiter_go import _api, _ops
from aiter_go._models.packed import FLOATS, OPTIONAL, Packed, Scheme, pack, round_up
from aiter_go._models.weight import DecodedWeight

_NAMES = "x - codes scales out"
_TILE = 32  # CUDA's tensor-core kernels need K, and for AWQ also N, to be a multiple of this
_SHUFFLED_FROM_K = 256  # in shorter rows, the padding of shuffled scales would outweigh the scales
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


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` that holds its weights in 4 bits only: `format` is "mxfp4", "nvfp4" or "awq".

    With `activations`, inputs are rounded to the same format (W4A4). `group_size` is AWQ's. The constructor gives
    weights of zero, for `load_state_dict` to fill; `from_linear` quantizes a layer.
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

        self._k = k = round_up(in_features, group_size if format == "awq" else _TILE)
        self._n = n = round_up(out_features, _TILE) if format == "awq" else out_features
        self._flags = _ops.QUANTIZE_X if activations and format == "mxfp4" else 0
        shapes = scheme.shapes(n, k)
        if format != "awq" and n and n % _TILE == 0 and k >= _SHUFFLED_FROM_K:
            self._flags |= _ops.W_SHUFFLED
            if format == "mxfp4":
                self._flags |= _ops.W_SCALE_SHUFFLED
                shapes["scales"] = (n, round_up(k // 32, 8)), (torch.uint8,)

        if format == "nvfp4":  # held as bytes, because neither pickle nor gloo can carry float8
            shapes["scales"] = shapes["scales"][0], (torch.uint8,)
        for name in ("codes", "scales", "zeros", "global_scale", *OPTIONAL):
            self.register_buffer(name, None)
        for name, (shape, dtypes) in shapes.items():
            self._buffers[name] = torch.zeros(shape, dtype=dtype if dtype in dtypes else dtypes[0], device=device)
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
        layer._store(pack(float_weight(linear), layer._scheme))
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
        """Copies the weights into the layout that the kernels read fastest, on the device where they are."""
        tensors = dict(packed.window(range(self._n), range(self._k)).tensors)
        laid_out = {}
        if self._flags & _ops.W_SHUFFLED:
            laid_out["codes"] = _ops.shuffle_weight(tensors.pop("codes"), 16, False)
        if self._flags & _ops.W_SCALE_SHUFFLED:
            tensors["scales"] = _api.e8m0_shuffle(tensors["scales"])[: self._n]
        if self.format == "nvfp4":
            tensors["scales"] = tensors["scales"].view(torch.uint8)
        if self.format == "awq" and self._dtype != torch.float32:
            tensors["scales"] = cast_if_exact(tensors["scales"], self._dtype)
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        self._buffers.update(copies | laid_out)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._buffers.items() if tensor is not None}

    def _typed_scales(self) -> Tensor:
        scales = self._buffers["scales"]
        return scales.view(torch.float8_e4m3fn) if self._scheme.format == "nvfp4" else scales

    def _padded(self) -> Packed:
        tensors = self._tensors() | {"scales": self._typed_scales()}
        if self._flags & _ops.W_SHUFFLED:
            tensors["codes"] = _api.unshuffle_weight(self.codes)
        if self._flags & _ops.W_SCALE_SHUFFLED:
            tensors["scales"] = _api.e8m0_unshuffle(self.scales, self._n, self._k // 32)
        return Packed(self._scheme, tensors)

    def _packed(self) -> Packed:
        """Undoes `_store`."""
        return self._padded().window(range(self.out_features), range(self.in_features))

    @property
    def format(self) -> str:
        return self._scheme.format

    @property
    def activations(self) -> bool:
        return self._scheme.activations

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Read-only, and decoded each time that it is computed with."""
        return self.dequantize() if torch.compiler.is_compiling() else DecodedWeight(self, self._dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights [out_features, in_features] as numbers, by default in the layer's dtype."""
        weight = self._padded().decode(dtype or self._dtype)
        return weight[: self.out_features, : self.in_features].contiguous()

    def forward(self, input: Tensor) -> Tensor:
        # The dicts are read directly because nn.Module.__getattr__ costs as much as the rest of this method.
        x, held, bias, scheme = input, self._buffers, self._parameters["bias"], self._scheme
        if x.dtype is torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"input has shape {list(x.shape)}, expected [..., {self.in_features}]")
        if self._k != self.in_features:
            x = pad(x, (0, self._k - self.in_features))
        if scheme.format == "awq":
            return self._awq_product(x, held["scales"], bias)
        if scheme.activations and scheme.format == "nvfp4":
            x = _round_to_nvfp4(x, held["input_scale"])
        weights, overall = (held["codes"], self._typed_scales()), held["global_scale"]
        return _ops.gemm(
            _NAMES, x, None, *weights, flags=self._flags, dtype=None, bias=bias, beta=1.0, global_scale=overall
        )

    def _awq_product(self, x: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype is not scales.dtype:
            if x.dtype is torch.float32:
                return self._awq_product(x.to(scales.dtype), scales, bias).float()
            if x.dtype in FLOATS:  # casting x instead could overflow fp16
                scales = scales.to(x.dtype)
        held, extra = self._buffers, self._n - self.out_features
        if not extra:
            return _ops.awq_gemm(x, held["codes"], scales, held["zeros"], bias)
        y = _ops.awq_gemm(x, held["codes"], scales, held["zeros"], None if bias is None else pad(bias, (0, extra)))
        return y[..., : self.out_features].contiguous()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """Shows the scales to `.to(dtype)` as integers, which it leaves alone."""
        self._dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        held = self._buffers
        floats = {name: tensor.dtype for name, tensor in self._tensors().items() if tensor.is_floating_point()}
        held.update({name: held[name].view(_SAME_SIZE_INTEGER[dtype.itemsize]) for name, dtype in floats.items()})
        try:
            return super()._apply(fn, recurse)
        finally:
            held.update({name: held[name].view(dtype) for name, dtype in floats.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        """Takes on what depends on the data: which optional scales there are, and the dtype of AWQ's scales."""
        scales = state_dict.get(prefix + "scales")
        if self.format == "awq" and scales is not None and scales.dtype in (torch.float16, torch.bfloat16):
            self.scales = self.scales.to(scales.dtype)
        if self.format == "nvfp4" and scales is not None:
            for name in OPTIONAL if self.activations else ("global_divisor",):
                self._buffers[name] = (
                    self.codes.new_ones((), dtype=torch.float32) if prefix + name in state_dict else None
                )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._scheme}"


def cast_if_exact(x: Tensor, dtype: torch.dtype) -> Tensor:
    cast = x.to(dtype)
    return cast if x.is_meta or torch.equal(cast.to(x.dtype), x) else x


def _round_to_nvfp4(x: Tensor, global_scale: Tensor | None) -> Tensor:
    """Without a calibrated scale, each call finds its own. Gradients pass straight through."""
    codes, scales, found = _ops.quantize_nvfp4(x.detach(), global_scale)
    rounded = _ops.dequantize(codes, scales, found if global_scale is None else global_scale, 0, x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded
