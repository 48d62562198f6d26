"""Programs written for a released version keep working: see released/README.md. Additions are allowed."""

import functools
import importlib
import json
from pathlib import Path

import pytest

import interface

FILES = sorted((Path(__file__).parents[1] / "released").glob("*/interface.json"))


@pytest.fixture(params=FILES, ids=lambda file: file.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def breaks(old, new):
    """The parameters of `interface.parameters` for which a call that fitted `old` means something else in `new`."""
    old, new = ([each.split(" ", 2) for each in side] for side in (old, new))
    by_name = {name: (position, kind, default) for position, (name, kind, *default) in enumerate(new)}
    kinds, broken = {kind for _, kind, *_ in new}, []
    for position, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            kept = kind in kinds
        elif kept := name in by_name:
            now_position, now_kind, now_default = by_name[name]
            in_place = kind == "KEYWORD_ONLY" or (now_position, now_kind) == (position, kind)
            kept = in_place and default in ([], now_default)
        broken += [] if kept else [name]
    known = {name for name, *_ in old}
    return broken + [name for name, kind, *default in new if not (name in known or default or kind.startswith("VAR_"))]


def test_breaks_are_noticed():
    def found(new):
        return breaks(interface.parameters(lambda a, b=1, *, c=2: 0), interface.parameters(new))

    assert found(lambda a, b=1, d=0, *, e=0, c=2: 0) == []
    assert found(lambda a, d=0, b=1, *, c=2: 0) == found(lambda a, b=2, *, c=2: 0) == ["b"]
    assert found(lambda a, b=1, *, d: 0) == ["c", "d"]


def test_names_and_signatures(released):
    for path, parameters in released["names"].items():
        module, name = path.split(":")
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if parameters is not None:
            assert not breaks(parameters, interface.parameters(value)), path


def test_commands(released):
    for command, flags in released["commands"].items():
        now = interface.flags(command)
        for flag, old in flags.items():
            new = now[flag]
            assert new["nargs"] in (old["nargs"], old["nargs"] is None and "?"), (command, flag)
            assert new["choices"] is None or set(old["choices"] or [None]) <= set(new["choices"]), (command, flag)
        assert all(flags.get(flag, {}).get("required") for flag in now if now[flag]["required"]), command


def test_environment(released):
    assert set(released["environment"]) <= set(interface.environment())
