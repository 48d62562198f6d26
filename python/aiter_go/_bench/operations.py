"""The ways to multiply by 4-bit weights, called as a user calls them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import aiter_go
from aiter_go import _plans
from aiter_go._bench import check
from aiter_go._bench.formats import FORMATS, Format, Weights
from aiter_go._bench.timing import Call
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4, gemm_a16wfp4_preshuffle

W4A4 = ("fused", "a4w4", "packed")
NAMES = (
    *(kind + layout + precision for kind in W4A4 for layout in ("", "-plain") for precision in ("", "-fp8")),
    *("mxfp4", "mxfp4-plain", "mxfp4-fp8", "mxfp4-plain-fp8", "nvfp4", "awq"),
    *("mxfp4-int8", "mxfp4-plain-int8", "nvfp4-int8", "awq-int8"),
)


def _format_of(kind: str) -> Format:
    return FORMATS["mxfp4" if kind in W4A4 else kind]


@dataclass(frozen=True)
class Operation:
    kind: str
    shuffled: bool
    precision: str

    @classmethod
    def named(cls, name: str) -> "Operation":
        kind, *options = name.split("-")
        shuffled = "plain" not in options and _format_of(kind).shuffles_dense
        return cls(kind, shuffled, next((option for option in options if option != "plain"), "exact"))

    @property
    def format(self) -> Format:
        return _format_of(self.kind)

    def pack(self, weight: Tensor, columns: Tensor) -> tuple[Weights, Tensor]:
        """The tensors that hold weight[N,K], and its rows `columns` as they should decode, in float64."""
        weights, decoded = self.format.quantize(weight, columns)
        if self.shuffled:
            weights = self.format.shuffle(weights)
        elif self.kind in ("a4w4", "packed"):
            weights = [weights[0], aiter_go.e8m0_shuffle(weights[1])]
        return self.viewed(weights), decoded

    def viewed(self, weights: Weights) -> Weights:
        """aiter's Triton kernel takes shuffled tensors with a row for each tile."""
        if not (self.shuffled and self.kind == "fused"):
            return weights
        q, scale = weights
        return [q.view(len(q) // 16, -1), scale.view(len(scale) // 32, -1)]

    def decode_activations(self, x: Tensor) -> Tensor:
        return check.round_to_mxfp4(x) if self.kind in W4A4 else x.double()

    def bind(self, x: Tensor, copies: Sequence[Sequence[Tensor]]) -> list[Call]:
        """One call for each copy of the packed weights."""
        if self.kind not in W4A4:
            return [self.format.bind(x, weights, self.shuffled, self.precision) for weights in copies]
        if self.kind == "fused":
            fused = gemm_a16wfp4_preshuffle if self.shuffled else gemm_a16wfp4
            return [partial(fused, x, q, scale, dtype=x.dtype, precision=self.precision) for q, scale in copies]

        gemm = partial(aiter_go.gemm_a4w4, dtype=x.dtype, bpreshuffle=self.shuffled, precision=self.precision)
        if self.kind == "packed":
            x_q, x_scale = aiter_go.quantize(x, shuffle=True)
            return [partial(gemm, x_q, q, x_scale, scale) for q, scale in copies]

        def quantize_and_multiply(q: Tensor, scale: Tensor) -> Tensor:
            x_q, x_scale = aiter_go.quantize(x, shuffle=True)
            return gemm(x_q, q, x_scale, scale)

        return [partial(quantize_and_multiply, q, scale) for q, scale in copies]

    def options(self, dtype: torch.dtype) -> dict[str, Any]:
        """As `precompile` takes them."""
        return {
            "format": self.format.name,
            "activations": {"fused": "quantize", "a4w4": "packed", "packed": "packed"}.get(self.kind, "float"),
            "dtype": dtype,
            "shuffled": self.shuffled,
            "precision": self.precision,
        }

    def describe(self, x: Tensor, n: int) -> str:
        return _plans.describe(len(x), n, x.shape[1], device=x.device, **self.options(x.dtype))
