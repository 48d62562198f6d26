"""Has the norm that follows each residual addition do that addition too."""

import functools
from typing import Any

from torch import Tensor


class Residual:
    """The hidden states `value + addend`, not yet added up.

    It is no tensor, so a model that does anything with it but add to it and normalize it fails, and runs without.
    """

    __slots__ = ("addend", "value")

    def __init__(self, value: Tensor, addend: Tensor | None = None) -> None:
        self.value, self.addend = value, addend

    def __add__(self, other: Any) -> "Residual":
        return Residual(self.total(), other) if isinstance(other, Tensor) else NotImplemented

    __radd__ = __add__

    def total(self) -> Tensor:
        if self.addend is not None:
            self.value, self.addend = self.value + self.addend, None
        return self.value


@functools.cache
def deferring(block: Any) -> type:
    """A subclass of a decoder layer's class, whose own code then runs on a `Residual`."""

    def forward(self: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
        stream = Residual(hidden_states) if isinstance(hidden_states, Tensor) else hidden_states
        return block.forward(self, stream, *args, **kwargs)

    return type(block.__name__, (block,), {"forward": forward, "__module__": block.__module__})
