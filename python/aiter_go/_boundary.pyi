"""The C module of pyext/module. Arguments are None, tensors, ints, floats and strs; a tuple stands for its items."""

from collections.abc import Callable
from typing import Any

def configure(*settings: object) -> None:
    """Takes the settings that _native.py lists."""

def call(name: str, *args: object) -> Any:
    """Runs a command, or an operator by its signature, on the device of its first tensor. Returns its text, or None."""

def check(name: str, *args: object) -> None:
    """Makes only the checks of dtypes and shapes. The results may be left out."""

def eager(name: str, allocate: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Returns `allocate(*args)`, filled by the operator, or NotImplemented if torch's dispatcher must see the call."""

def set_batch_invariant(on: bool) -> None:
    """For every later call of the process."""
