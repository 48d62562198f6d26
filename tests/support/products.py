"""Every GEMM behind one interface, so that one test covers them all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import aiter_go
import reference as ref
from aiter_go.ops.triton import gemm_a16wfp4 as a16
from aiter_go.ops.triton import gemm_afp4wfp4 as afp4


@dataclass
class Product:
    name: str
    function: Callable
    arguments: str  # in the function's order; `arrange` explains the words
    activations: str  # "packed" by the caller, "quantized" by the function, or "dense"
    format: str = "mxfp4"
    out: str | None = None  # the keyword for an output tensor
    group: int = 32  # of AWQ

    @property
    def n_multiple(self):
        return 16 if self.shuffles_weights else 8 if self.format == "awq" else 1

    @property
    def k_multiple(self):
        return 32 if self.shuffles_weights or self.format == "awq" else 16 if self.format == "nvfp4" else 2

    @property
    def shuffles_weights(self):
        return "w:shuffled" in self.arguments or "w:grouped" in self.arguments

    def operands(self, x, w, *, row_multiple=256):
        """Returns (arguments, x64, w64). Each of x and w is floats, or already (codes, scales)."""
        tensors = {}
        if self.activations == "packed":
            tensors["x"], tensors["xs"] = x if isinstance(x, tuple) else ref.quantize_mxfp4(x)
            x64 = ref.decode_mxfp4(tensors["x"], tensors["xs"])
        else:
            x = tensors["x"] = ref.decode_mxfp4(*x).bfloat16() if isinstance(x, tuple) else x
            x64 = x.double() if self.activations == "dense" else ref.decode_mxfp4(*ref.quantize_mxfp4(x))
        if self.format == "awq":
            tensors["w"], tensors["ws"], tensors["wz"] = packed = ref.quantize_awq(w, self.group, x.dtype)
            w64 = ref.decode_awq(*packed).T
        elif self.format == "nvfp4":
            q, scale, tensors["global"] = ref.quantize_nvfp4(w)
            tensors["w"], tensors["ws"] = q, scale.view(torch.float8_e4m3fn)
            w64 = ref.decode_nvfp4(q, scale, tensors["global"])
        else:
            tensors["w"], tensors["ws"] = w if isinstance(w, tuple) else ref.quantize_mxfp4(w)
            w64 = ref.decode_mxfp4(tensors["w"], tensors["ws"])
        return [arrange(word, tensors, row_multiple) for word in self.arguments.split()], x64, w64

    def random(self, m, n, k, device, dtype=torch.bfloat16, kind="normal"):
        x, w = (ref.random_floats(rows, k, device=device, dtype=dtype, kind=kind) for rows in (m, n))
        return self.operands(x, w)


def arrange(word, tensors, row_multiple):
    """`name:layout` is that tensor "shuffled", or shuffled and viewed as the preshuffle functions do ("grouped").

    Padding is NaN. "grouped_from_32" leaves fewer than 32 rows plain.
    """
    name, _, layout = word.partition(":")
    tensor = tensors[name]
    if name == "xs" and layout:
        tensor = tensor.flatten(0, -2)
    if not layout or (layout == "grouped_from_32" and len(tensor) < 32):
        return tensors[name]
    shuffled, group = (
        (ref.shuffle_weight(tensor), 16) if name == "w" else (ref.e8m0_shuffle(tensor, 255, row_multiple), 32)
    )
    return shuffled if layout == "shuffled" else shuffled.view(len(shuffled) // group, -1)


def _nvfp4_gemm(x, q, scale, global_scale, **options):
    return aiter_go.weight_only_gemm(x, q, scale, global_scale=global_scale, **options)


_plain_a4w4 = partial(aiter_go.gemm_a4w4, bpreshuffle=False)
_shuffled_mxfp4 = partial(aiter_go.weight_only_gemm, shuffled=True)
_shuffled_nvfp4 = partial(_nvfp4_gemm, shuffled=True)

PRODUCTS = [
    Product("a4w4", aiter_go.gemm_a4w4, "x w:shuffled xs:shuffled ws:shuffled", "packed", out="out"),
    Product("a4w4_plain", _plain_a4w4, "x w xs:shuffled ws:shuffled", "packed", out="out"),
    Product("afp4wfp4", afp4.gemm_afp4wfp4, "x w xs ws", "packed", out="y"),
    Product("afp4wfp4_scales", afp4.gemm_afp4wfp4_preshuffled_scales, "x w xs:grouped ws:grouped", "packed", out="y"),
    Product(
        "afp4wfp4_preshuffle",
        afp4.gemm_afp4wfp4_preshuffle,
        "x w:grouped xs:grouped_from_32 ws:grouped",
        "packed",
        out="y",
    ),
    Product("a16wfp4", a16.gemm_a16wfp4, "x w ws", "quantized", out="y"),
    Product("a16wfp4_preshuffle", a16.gemm_a16wfp4_preshuffle, "x w:grouped ws:grouped", "quantized", out="y"),
    Product("mxfp4", aiter_go.weight_only_gemm, "x w ws", "dense"),
    Product("mxfp4_shuffled", _shuffled_mxfp4, "x w:shuffled ws:shuffled", "dense"),
    Product("nvfp4", _nvfp4_gemm, "x w ws global", "dense", "nvfp4"),
    Product("nvfp4_shuffled", _shuffled_nvfp4, "x w:shuffled ws global", "dense", "nvfp4"),
    Product("awq", aiter_go.awq_gemm, "x w ws wz", "dense", "awq"),
]
BY_NAME = {product.name: product for product in PRODUCTS}


def each(condition=lambda product: True):
    """Runs a test once for each `product` that meets the condition."""
    return pytest.mark.parametrize("product", [p for p in PRODUCTS if condition(p)], ids=lambda p: p.name)
