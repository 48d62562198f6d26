"""How compressed-tensors describes and stores each format: what its config calls a `format`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from aiter_go._checkpoints import int4
from aiter_go._checkpoints.makers.base import Layer, Settings, expect, int4_scheme, plain_shapes
from aiter_go._formats import FLOATS, FORMATS, Scheme, Shapes, Tensors
from aiter_go._formats.base import ceil_div

_RECIPROCAL = ("global_scale", "input_scale")
_INDICES = (torch.int32, torch.int64)


class Packing(ABC):
    """Its methods for tensors are `Maker`'s, for one format."""

    name: str  # in the config
    format: str

    @abstractmethod
    def read_group(self, weights: Settings, inputs: Settings | None) -> Callable[[Layer], Scheme]:
        """From the `weights` and `input_activations` of one of `config_groups`. Activations of 8 bits stay floats."""

    @abstractmethod
    def write_group(self, scheme: Scheme) -> tuple[Settings, Settings | None]:
        """Undoes `read_group`."""

    @abstractmethod
    def sizes(self, found: Tensors) -> tuple[int, int]: ...

    @abstractmethod
    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes: ...

    @abstractmethod
    def to_packed(self, stored: Tensors, scheme: Scheme, k: int) -> Tensors: ...

    @abstractmethod
    def from_packed(self, tensors: Tensors) -> Tensors: ...


def expect_plain_floats(weights: Settings) -> None:
    expect(weights, "type", "float", within="weights.")
    expect(weights, "symmetric", True, None, within="weights.")
    expect(weights, "actorder", "weight", "static", False, None, within="weights.")


@dataclass(frozen=True)
class FP4(Packing):
    """Our plain layout, with the reciprocals of global scales."""

    name: str
    format: str
    strategy: str
    scale_dtype: torch.dtype
    dynamic: bool | str  # of quantized activations

    def read_group(self, weights: Settings, inputs: Settings | None) -> Callable[[Layer], Scheme]:
        expect_plain_floats(weights)
        activations = inputs is not None and expect(inputs, "num_bits", 4, 8, 16, within="input_activations.") == 4
        scheme = Scheme(self.format, activations)
        expect(weights, "group_size", scheme.block, within="weights.")
        if inputs is not None and activations:
            for key, value in (("type", "float"), ("group_size", scheme.block), ("dynamic", self.dynamic)):
                expect(inputs, key, value, within="input_activations.")
            expect(inputs, "symmetric", True, None, within="input_activations.")
        return lambda _: scheme

    def write_group(self, scheme: Scheme) -> tuple[Settings, Settings | None]:
        weights = {
            "num_bits": 4,
            "type": "float",
            "symmetric": True,
            "strategy": self.strategy,
            "group_size": scheme.block,
            "dynamic": False,
            "scale_dtype": str(self.scale_dtype),
        }
        return weights, weights | {"dynamic": self.dynamic} if scheme.activations else None

    def sizes(self, found: Tensors) -> tuple[int, int]:
        return FORMATS[self.format].sizes(found["codes"], found["scales"])[:2]

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        return plain_shapes(scheme, n, k)

    def to_packed(self, stored: Tensors, scheme: Scheme, k: int) -> Tensors:
        tensors = stored | {role: stored[role].reciprocal() for role in _RECIPROCAL if role in stored}
        return tensors | ({"global_divisor": stored["global_scale"]} if "global_scale" in stored else {})

    def from_packed(self, tensors: Tensors) -> Tensors:
        stored = {role: tensors[role] for role in ("codes", "scales")}
        stored |= {role: tensors[role].reciprocal().reshape(1) for role in _RECIPROCAL if role in tensors}
        if (divisor := tensors.get("global_divisor")) is not None:
            stored["global_scale"] = divisor.reshape(1)
        return stored


MXFP4 = FP4("mxfp4-pack-quantized", "mxfp4", "group", torch.uint8, True)
NVFP4 = FP4("nvfp4-pack-quantized", "nvfp4", "tensor_group", torch.float8_e4m3fn, "local")


@dataclass(frozen=True)
class Int4(Packing):
    """Codes [N, K / 8], scales [N, groups] and zero points [N / 8, groups], all raised by 8."""

    # Whether a checkpoint's layers lack zero points, and have groups in act-order. None where they differ.
    symmetric: bool | None = True
    act_order: bool | None = False

    name, format = "pack-quantized", "awq"

    def read_group(self, weights: Settings, inputs: Settings | None) -> Callable[[Layer], Scheme]:
        expect(weights, "type", "int", within="weights.")
        if inputs is not None:
            expect(inputs, "num_bits", 8, 16, within="input_activations.")
        by_channel = expect(weights, "strategy", "group", "channel", None, within="weights.") == "channel"
        return int4_scheme(-1 if by_channel else weights.get("group_size"))

    def write_group(self, scheme: Scheme) -> tuple[Settings, Settings | None]:
        weights = {"num_bits": 4, "type": "int", "symmetric": self.symmetric, "dynamic": False}
        return weights | {"strategy": "group", "group_size": scheme.block}, None

    def sizes(self, found: Tensors) -> tuple[int, int]:
        n, words = found["codes"].shape
        if found["codes"].dtype == torch.int8:
            return n, words
        return n, int(found["shape"][1]) if "shape" in found and found["shape"].shape == (2,) else 8 * words

    def shapes(self, scheme: Scheme, n: int, k: int, found: Tensors) -> Shapes:
        groups = ceil_div(k, scheme.block)
        shapes: Shapes = {"codes": ((n, ceil_div(k, 8)), (torch.int32,)), "scales": ((n, groups), FLOATS)}
        if found["codes"].dtype == torch.int8:
            shapes["codes"] = (n, k), (torch.int8,)
        if "zeros" in found and found["zeros"].dtype == torch.int8:  # older versions leave them unpacked
            shapes["zeros"] = (n, groups), (torch.int8,)
        elif "zeros" in found or self.symmetric is False:
            shapes["zeros"] = (ceil_div(n, 8), groups), (torch.int32,)
        if "groups" in found or self.act_order:
            shapes["groups"] = (k,), _INDICES
        return shapes | ({"shape": ((2,), _INDICES)} if "shape" in found else {})

    def to_packed(self, stored: Tensors, scheme: Scheme, k: int) -> Tensors:
        codes, scales = int4.codes_to_awq(_words(stored["codes"]).T, k), int4.half_scales(stored["scales"]).T
        if (zeros := stored.get("zeros")) is None:
            zeros = codes.new_full((len(scales), codes.shape[1]), int4.EIGHTS)
        else:
            zeros = int4.zeros_to_awq(_words(zeros.T))
        tensors = {"codes": codes, "scales": scales, "zeros": zeros}
        return tensors | (int4.sort_groups(codes, stored["groups"], scheme.block) if "groups" in stored else {})

    def from_packed(self, tensors: Tensors) -> Tensors:
        codes, scales = tensors["codes"], tensors["scales"].T
        shape = torch.tensor([len(scales), len(codes)])
        zeros = {} if self.symmetric else {"zeros": int4.zeros_from_awq(tensors["zeros"]).T}
        return {"codes": int4.codes_from_awq(codes).T, "scales": scales, "shape": shape} | zeros


def _words(values: Tensor) -> Tensor:
    """Packs them along the last axis, if each has a byte."""
    if values.dtype != torch.int8:
        return values
    if values.min() < -8 or values.max() > 7:
        raise int4.BadValues("codes", "or its zero points have values beyond 4 bits")
    return int4.to_words(values + 8)
