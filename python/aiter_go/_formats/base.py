"""What a weight format must know."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
TILE = 32  # CUDA's tensor-core kernels need K, and for some formats also N, to be a multiple of this

# Some checkpoints put a step before the product, in any format: x = (x * input_factors)[..., input_order].
INPUT_STEPS = ("input_factors", "input_order")
# A layer's tensors go by their roles.
ROLES = ("codes", "scales", "zeros", "global_scale", "input_scale", "global_divisor", *INPUT_STEPS)
PRECISIONS = ("exact", "fp8", "int8")
Tensors = dict[str, Tensor]
Held = Mapping[str, Any]  # tensors in the kernels' layout; a role that is not in use may be absent or None
Shapes = dict[str, tuple[tuple[int, ...], tuple[torch.dtype, ...]]]  # a shape, and the dtypes that it may have


class Geometry(Protocol):
    """What a format is told of a `KernelLayout`."""

    out_features: int
    n: int
    k: int
    block: int
    activations: bool
    flags: int
    precision: str


class Format(ABC):
    """Knows a format in the plain layout that checkpoints use, and in the one that the kernels read fastest."""

    name: str
    block: int | None  # how many weights of a row share a scale; None where the user chooses
    word = 1  # how many rows are packed together
    rows_axis = 0  # of its tensors that have two dimensions
    quantizes_activations = False
    calibrated = False  # whether quantized activations have an `input_scale`, found from typical inputs
    optional: tuple[str, ...] = ()  # roles of fp32 scalars that only some layers have
    scale_powers: tuple[float, ...] = (0, 0.25, 0.5)  # of inputs' magnitudes: the channel scales that calibration tries

    # What its products take, for `precompile`.
    number: int  # its `quant.Format` in Go
    dtypes: tuple[torch.dtype, ...] = FLOATS
    activation_kinds: tuple[str, ...] = ("float",)  # the default comes first
    k_multiple: int | None = None  # None for the block
    can_shuffle = shuffled_by_default = False

    @abstractmethod
    def shapes(self, n: int, k: int, block: int) -> Shapes:
        """Of the plain tensors for weights [n, k]."""

    @abstractmethod
    def sizes(self, codes: Tensor, scales: Tensor) -> tuple[int, int, int]:
        """Undoes `shapes`: n, k and the block."""

    @abstractmethod
    def corners(self, row: int, column: int, block: int) -> dict[str, tuple[int, int]]:
        """Where that weight lies in each plain tensor that has two dimensions."""

    @abstractmethod
    def quantize(self, weight: Tensor, block: int, largest: float | None) -> Tensors:
        """Rounds whole blocks and words to nearest. A global scale is chosen for magnitudes up to `largest`."""

    @abstractmethod
    def encode(self, levels: Tensor, scales: Tensor, zeros: Tensor) -> Tensors:
        """Packs the results of the operator `round_blocks`: levels [K, N], and the others [K / block, N]."""

    @abstractmethod
    def decode(self, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        """The weights [N, K], bit for bit as their makers decode them."""

    @abstractmethod
    def has_finite_scales(self, tensors: Tensors) -> bool:
        """Whether every block scale is a number."""

    @abstractmethod
    def decode_rows(self, tensors: Tensors, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """`decode(tensors, dtype)[rows]`, without decoding the others."""

    @abstractmethod
    def select(self, tensors: Tensors, rows: Tensor) -> Tensors:
        """The tensors of `corners`, for those rows alone. A row of -1 holds zeros."""

    @abstractmethod
    def padded(self, n: int, k: int, block: int) -> tuple[int, int]:
        """The sizes at which the kernels hold weights [n, k]."""

    def flags(self, n: int, k: int, activations: bool) -> int:
        """The product's flags for padded weights [n, k], which say what `arrange` shuffles."""
        return 0

    def held_shapes(self, layout: Geometry) -> Shapes:
        return self.shapes(layout.n, layout.k, layout.block)

    @abstractmethod
    def arrange(self, layout: Geometry, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        """Puts padded plain tensors into the kernels' layout, for activations of `dtype`. May return views."""

    def restore(self, layout: Geometry, held: Tensors) -> Tensors:
        """Undoes `arrange`."""
        return held

    def widened(self, tensors: Tensors) -> Tensors:
        """Plain tensors with which the product of fp32 activations may exceed fp16's range."""
        return tensors

    def round_rows(self, x: Tensor, input_scales: Tensor | None) -> Tensor:
        """What W4A4 makes of the rows of `x`, which may each have an input scale. Gradients pass straight through."""
        raise NotImplementedError

    @abstractmethod
    def product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None) -> Tensor:
        """`x @ W.T + bias`, from `x` [..., k] to [..., out_features]."""

    @abstractmethod
    def gated_product(self, layout: Geometry, x: Tensor, held: Held, bias: Tensor | None, function: str) -> Tensor:
        """`function(gate) * up` for weights only, whose rows are those of gate, then those of up, and no padding."""


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}, expected one of {', '.join(map(repr, PRECISIONS))}")
    return precision


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def round_up(n: int, d: int) -> int:
    return ceil_div(n, d) * d


def cast_if_exact(x: Tensor, dtype: torch.dtype) -> Tensor:
    cast = x.to(dtype)
    return cast if x.is_meta or torch.equal(cast.to(x.dtype), x) else x


def largest_magnitude(x: Tensor) -> float:
    """Without a copy of `x`. NaN if it holds one."""
    return torch.stack(torch.aminmax(x.detach())).abs().max().item() if x.numel() else 0.0
