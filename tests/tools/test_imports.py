"""Imports flow one way: see docs/architecture.md."""

import ast
import graphlib
from pathlib import Path

import aiter_go
from aiter_go._formats import FORMATS

ROOT = Path(aiter_go.__file__).parent
ORDER = ["_ops", "_formats", "_nn", "_quantize", "_checkpoints", "_integrations", "_models", "_cli"]
FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}


def imports(file):
    """The modules that it names anywhere, also inside functions."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def rank(module):
    package = [*module.split("."), ""][1]
    return ORDER.index(package) if module.startswith("aiter_go.") and package in ORDER else None


GRAPH = {module: set(imports(file)) for module, file in FILES.items() if rank(module) is not None}


def test_no_package_imports_a_later_one():
    pairs = [(module, used) for module, uses in GRAPH.items() for used in uses if rank(used) is not None]
    assert pairs
    assert [(module, used) for module, used in pairs if rank(used) > rank(module)] == []


def test_only_a_formats_own_code_asks_for_it_by_name():
    def asks(node):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        parts = [part for side in sides for part in getattr(side, "elts", [side])]
        return any(isinstance(part, ast.Constant) and part.value in FORMATS for part in parts)

    trees = {module: ast.parse(file.read_text()) for module, file in FILES.items() if "._formats." not in module}
    assert [(module, node.lineno) for module, tree in trees.items() for node in ast.walk(tree) if asks(node)] == []


def test_no_circle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= GRAPH.keys()


def test_formats_layers_and_checkpoints_need_no_model_library():
    below = {module: uses for module, uses in GRAPH.items() if rank(module) < ORDER.index("_integrations")}
    libraries = ("transformers", "peft", "vllm")
    assert [module for module, uses in below.items() if any(used.startswith(libraries) for used in uses)] == []
