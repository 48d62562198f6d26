"""The weight formats. Each is one `Format`; `Scheme`, `Packed` and `KernelLayout` apply it to a layer."""

from aiter_go._formats.base import FLOATS, Format, Shapes, Tensors
from aiter_go._formats.layout import KernelLayout
from aiter_go._formats.packed import Packed
from aiter_go._formats.scheme import DEFAULT_FORMAT, FORMATS, Scheme

__all__ = ["DEFAULT_FORMAT", "FLOATS", "FORMATS", "Format", "KernelLayout", "Packed", "Scheme", "Shapes", "Tensors"]
