"""The batch-invariant mode."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from aiter_go._native import set_batch_invariant

_lock = threading.Lock()
_holders = 0


def hold(count: int = 1) -> None:
    """Turns the mode on, until as many have been given back with a negative `count`."""
    global _holders
    with _lock:
        _holders += count
        set_batch_invariant(_holders > 0)


def is_on() -> bool:
    return _holders > 0


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Makes the bits of each row of a product independent of the other rows and of their number.

    It holds for dense products and experts, in all threads, while any thread is inside it. A CUDA graph keeps the mode
    in which it was captured. AITER_GO_BATCH_INVARIANT=1 turns it on for the whole process.
    """
    hold()
    try:
        yield
    finally:
        hold(-1)


_setting = os.environ.get("AITER_GO_BATCH_INVARIANT") or "0"
if _setting not in ("0", "1"):
    raise ValueError(f"AITER_GO_BATCH_INVARIANT is {_setting!r}, expected 0 or 1")
hold(int(_setting))
