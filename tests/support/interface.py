"""Describes what programs can rely on: public names and signatures, commands with their flags, and the environment."""

import argparse
import contextlib
import enum
import importlib
import inspect
import io
import pkgutil
import re
import sys
from pathlib import Path

import aiter_go
from aiter_go import _cli


def parameters(function):
    """Each as "name kind" or "name kind default"."""
    return [
        f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("aiter_go")


def public_modules():
    for module in pkgutil.walk_packages(aiter_go.__path__, "aiter_go."):
        if not module.name.startswith(("aiter_go._", "aiter_go.lib")):
            importlib.import_module(module.name)
    return sorted(name for name in sys.modules if re.match(r"aiter_go($|\.[a-z])", name))


def names():
    """{"module:name": its parameters, or None for what is no function}."""
    found = {}
    for path in public_modules():
        module = sys.modules[path]
        for name, value in vars(module).items():
            defined = is_ours(value) and value.__module__ != "aiter_go._compat"
            listed = name in vars(module).get("__all__", [name] if defined or path.endswith(".dtypes") else [])
            if name.startswith("_") or not listed or name == "missing_names":
                continue
            is_class = inspect.isclass(value)
            has_signature = inspect.isfunction(value) or (is_class and not issubclass(value, enum.Enum))
            found[f"{path}:{name}"] = parameters(value) if has_signature and is_ours(value) else None
            for member in vars(value) if is_class else ():
                if not member.startswith("_"):
                    method = getattr(value, member)
                    found[f"{path}:{name}.{member}"] = parameters(method) if inspect.isroutine(method) else None
    return found


def flags(command):
    """{flag, or the number of a positional argument: how it is parsed}."""
    parser = argparse.ArgumentParser()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        importlib.import_module(f"aiter_go._cli.{command}").main(parser, ["--help"])
    found, position = {}, 0
    for action in parser._actions:
        position += not action.option_strings
        for flag in action.option_strings or [str(position)]:
            choices = action.choices and sorted(action.choices)
            found[flag] = {"nargs": action.nargs, "required": action.required, "choices": choices}
    return found


def environment():
    """Those of the documented variables whose names stand in the package's code or in its native library."""
    files = [file for file in Path(aiter_go.__file__).parent.rglob("*") if file.suffix in (".py", ".so")]
    known = (b"AITER_GO_CACHE_DIR", b"AITER_GO_CACHE_MB", b"AITER_GO_NVRTC", b"CUDA_HOME")
    return sorted({name.decode() for file in files for name in known if name in file.read_bytes()})


def describe():
    commands = {command: flags(command) for command in _cli.COMMANDS}
    return {"names": names(), "commands": commands, "environment": environment()}
