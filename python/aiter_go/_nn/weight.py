"""What a packed layer shows as its `weight`."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from aiter_go._torch_private import without_subclass_functions


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the weight of a QuantizedLinear is packed and cannot be changed: change the float layer and quantize that"
    )


class DecodedWeight(Tensor):
    """Has the float weight's shape, dtype and device, which models and peft look at, but no storage.

    Code that computes with it gets the decoded values. Code that writes to it gets an error, not a lost update.
    """

    layer: Any
    _is_hf_initialized = True  # or transformers would fill it with random numbers

    def __new__(cls, layer: Any, dtype: torch.dtype) -> "DecodedWeight":
        shape = layer.out_features, layer.in_features
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=layer.codes.device)
        self.layer = layer
        return self

    data = property(lambda self: self, _refuse)  # type: ignore[assignment]
    __setitem__ = _refuse

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedWeight({self.layer.dequantize()})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method also keeps nn.TransformerEncoderLayer off the fused path that skips `forward`.
        with without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].layer, args[0].dtype)
        if func._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            _refuse()
        args, kwargs = tree_map_only(cls, lambda weight: weight.layer.dequantize(weight.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)
