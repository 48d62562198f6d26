"""An embedding whose table stays packed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._formats import KernelLayout, Packed, Scheme
from aiter_go._formats.base import ROLES
from aiter_go._nn.linear import scales_as_integers, take_on
from aiter_go._nn.weight import DecodedWeight


def is_plain_embedding(module: Any) -> bool:
    """Whether it is an nn.Embedding, or a subclass such as Gemma's, which scales what that looks up."""
    return isinstance(module, nn.Embedding) and module.max_norm is None and "weight" in module._parameters


class QuantizedEmbedding(nn.Embedding):
    """Holds its table as a `QuantizedLinear` holds its weights, but unshuffled, and decodes the rows asked for."""

    codes: Tensor
    _buffers: dict[str, Any]
    _dtype: torch.dtype
    _layout: KernelLayout
    _original: type = nn.Embedding
    _was_conv1d = False

    @staticmethod
    def convert(embedding: Any, scheme: Scheme) -> None:
        """In place, and empty until `_store`. A subclass keeps its `forward`, which finds ours as its parent's."""
        weight = embedding._parameters.pop("weight")
        embedding.__class__ = _packed_class(embedding.__class__)
        count, width = weight.shape
        embedding._dtype, embedding._layout = weight.dtype, KernelLayout(scheme, count, width, shuffled=False)
        for role, tensor in embedding._layout.empty(weight.dtype, "meta").items():
            embedding.register_buffer(role, tensor)

    out_features = property(lambda self: self.num_embeddings)
    in_features = property(lambda self: self.embedding_dim)
    _scheme = property(lambda self: self._layout.scheme)

    def _store(self, packed: Packed) -> None:
        self._buffers.update(self._layout.arrange(packed, self._dtype))

    def _tensors(self) -> dict[str, Tensor]:
        return {role: tensor for role, tensor in self._buffers.items() if tensor is not None and role in ROLES}

    def _packed(self) -> Packed:
        return self._layout.restore(self._buffers)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Read-only, and decoded each time that it is computed with."""
        return self.dequantize() if torch.compiler.is_compiling() else DecodedWeight(self, self._dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._layout.decode(self._buffers, dtype or self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        rows = self._layout.decode_rows(self._buffers, input.flatten(), self._dtype)
        return rows.view(*input.shape, self.embedding_dim)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedEmbedding":
        self._dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        with scales_as_integers(self._buffers):
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        take_on(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """pickle cannot find a class that was made at run time."""
        return _blank, (self._original,), self.__getstate__()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._scheme}"


@functools.cache
def _packed_class(original: type) -> type:
    if original is nn.Embedding:
        return QuantizedEmbedding
    return type(f"Quantized{original.__name__}", (original, QuantizedEmbedding), {"_original": original})


def _blank(original: type) -> QuantizedEmbedding:
    return object.__new__(_packed_class(original))
