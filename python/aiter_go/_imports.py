"""Acts on another library's module once a program imports it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with the module: now if it has been imported, or else once it has run. It imports nothing."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
    elif (watcher := Watcher(name, action)) not in sys.meta_path:
        sys.meta_path.insert(0, watcher)


@dataclass(unsafe_hash=True)  # tools keep finders in sets
class Watcher:
    """Lets the other finders find the module."""

    name: str
    action: Callable[[ModuleType], None]
    searching: bool = field(default=False, compare=False)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True  # the import system holds its lock around finders
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None or name in sys.modules:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self.action(module)

        spec.loader.exec_module = execute_and_act
        return spec
