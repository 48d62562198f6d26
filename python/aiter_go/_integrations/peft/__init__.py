"""Adapters over packed weights. peft has no interface for other libraries' layers, so `tuner` extends its own code."""

import warnings
from types import ModuleType

from aiter_go._imports import when_imported


def extend_when_imported() -> None:
    """Imports nothing: peft takes seconds to, and may be absent."""
    when_imported("peft", _extend)


def _extend(peft: ModuleType) -> None:
    try:
        from aiter_go._integrations.peft import tuner

        tuner.extend()
    except (ImportError, AttributeError) as error:  # must not stop programs that use peft for other models
        warnings.warn(f"aiter_go cannot merge adapters or adapt experts with this peft: {error}", stacklevel=1)
