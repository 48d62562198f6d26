"""What is shown to the user while a model is converted."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def progress(
    items: Iterable[Item], title: str, shown: bool, total: int | None = None, unit: str = "layer"
) -> Iterator[Item]:
    """A bar on a terminal, where tqdm is installed."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        return iter(items)
    return iter(tqdm(items, title, total, unit=unit, leave=False, disable=None if shown else True))
