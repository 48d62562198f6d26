"""Adapters over packed weights. peft has no interface for other libraries' layers, so `tuner` extends its own code."""

import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def extend_when_imported() -> None:
    """Imports nothing: peft takes seconds to, and may be absent."""
    if sys.modules.get("peft") is not None:
        _extend()
    else:
        sys.meta_path.insert(0, _Watcher())


def _extend() -> None:
    try:
        from aiter_go._integrations.peft import tuner

        tuner.extend()
    except (ImportError, AttributeError) as error:  # must not stop programs that use peft for other models
        warnings.warn(f"aiter_go cannot merge adapters or adapt experts with this peft: {error}", stacklevel=1)


class _Watcher:
    """Lets the other finders find peft, and acts once it has run."""

    searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "peft" or self.searching:
            return None
        self.searching = True  # the import system holds its lock around finders
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None or name in sys.modules:
            return None
        execute = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                _extend()

        spec.loader.exec_module = execute_and_extend
        return spec
