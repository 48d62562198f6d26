"""What the aiter-shaped modules share: their options, and errors for all of aiter that aiter_go lacks."""

import opcode
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_SEE_TABLE = "It covers aiter's MXFP4 API only: see the compatibility table in docs/compatibility.md."


def refusal(what: str) -> NotImplementedError:
    """The error for an option that would change the result in a way that we do not implement."""
    return NotImplementedError(f"aiter_go does not support {what}. {_SEE_TABLE}")


def require_even(scaling_mode: str) -> None:
    """aiter rounds to "even" whatever this option says; someone who asks for more should not get that silently."""
    if scaling_mode != "even":
        raise refusal(f"scaling_mode={scaling_mode!r}, only 'even' (aiter_go.quantize has other roundings)")


def scale_layout(shuffle: bool | None, scale_shuffle_padding: bool | None) -> str:
    """The operators' name for what the fused quantizers' two switches ask for."""
    return "shuffled" if shuffle else "padded" if scale_shuffle_padding else "plain"


def missing_names(module: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` of an aiter-shaped module."""

    def explain(name: str) -> Any:
        qualified = f"{module}.{name}"
        if qualified in sys.modules:  # a submodule that is still being imported
            return sys.modules[qualified]
        message = f"module {module!r} has no attribute {name!r}: aiter_go does not provide it. {_SEE_TABLE}"
        # hasattr needs an AttributeError, but `from module import name` would discard that one's message.
        caller = sys._getframe().f_back
        if caller and opcode.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
            raise ImportError(message, name=module)
        raise AttributeError(message)

    return explain


def also_importable_as(name: str, module: ModuleType) -> None:
    """Gives one module object a second import path."""
    sys.modules[name] = module


class _MissingModules:
    """The last of the import system's finders, asked only for what all others lack."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        ours = sys.modules.get(name.partition(".")[0]) is sys.modules.get("aiter_go", self)
        # importlib.util.find_spec asks the same question as an import does, and must be answered with None.
        asker = sys._getframe(1).f_back
        if ours and asker and asker.f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(
                f"No module named {name!r}: aiter_go does not provide it. {_SEE_TABLE}", name=name
            )


sys.meta_path.append(_MissingModules())
