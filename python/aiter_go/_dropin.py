"""Makes `import aiter` give aiter_go, in this process and in the Python processes that it starts."""

import builtins
import importlib
import importlib.util
import logging
import os
import pkgutil
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from aiter_go import _hip
from aiter_go._compat import NOT_PROVIDED, logger

# Holds only aiter.py, which installs the drop-in when a child imports it. Nothing else puts it on a path.
_CHILD_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_aiter_path")


class _Aliases:
    """Finds and loads aiter.P as the module object aiter_go.P, so that no module runs twice."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, dot, rest = name.partition(".")
        if root != "aiter" or (real := importlib.util.find_spec(f"aiter_go{dot}{rest}")) is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin, loader_state=real.name)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves importlib to make a placeholder: it would overwrite the `__spec__` of the real module."""

    def exec_module(self, placeholder: ModuleType) -> None:
        assert placeholder.__spec__
        sys.modules[placeholder.__name__] = importlib.import_module(placeholder.__spec__.loader_state)


_ALIASES = _Aliases()


def install_as_aiter() -> None:
    """Makes `aiter` and all its submodules resolve to aiter_go's, here and in child processes.

    Call it before anything imports aiter; calling it again does nothing. Children inherit it through `sys.path` and
    `PYTHONPATH`, which each gain one entry. From then on, torch's `load_inline` compiles HIP sources with nvcc.
    """
    package = sys.modules["aiter_go"]
    if (present := sys.modules.get("aiter")) not in (None, package):
        raise RuntimeError(
            f"another aiter is already imported ({present!r}): call aiter_go.install_as_aiter() before "
            "anything imports aiter, or start the program with `python -m aiter_go run`"
        )
    sys.modules["aiter"] = package
    if _ALIASES not in sys.meta_path:
        sys.meta_path.insert(0, _ALIASES)
    _show_log()
    _hip.install()

    # multiprocessing hands sys.path to its children. Programs expect their own folder first, so it stays there
    # unless it holds an aiter.
    if _CHILD_PATH not in sys.path:
        sys.path.insert(0 if PathFinder.find_spec("aiter", sys.path[:1]) else 1, _CHILD_PATH)
    inherited = os.environ.get("PYTHONPATH", "")
    if inherited.split(os.pathsep)[0] != _CHILD_PATH:
        os.environ["PYTHONPATH"] = _CHILD_PATH + os.pathsep + inherited if inherited else _CHILD_PATH


def _show_log() -> None:
    """Scripts print their results through `aiter.logger`."""
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
        logger.addHandler(handler)
        level = os.environ.get("AITER_LOG_LEVEL", "").upper()
        logger.setLevel(level if level in ("DEBUG", "WARNING", "ERROR") else "INFO")
        logger.propagate = False


def run(argv: list[str]) -> None:
    """Does what `python script.py ARGS` or `python -m module ARGS` does, with aiter_go as aiter."""
    if argv and argv[0].startswith("-m") and argv[0] != "-m":
        argv = ["-m", argv[0][2:], *argv[1:]]
    if not argv or argv == ["-m"] or (argv[0].startswith("-") and argv[0] != "-m"):
        raise _usage_error("expected SCRIPT [ARGS] or -m MODULE [ARGS]")

    # This stays __main__ for good, where runpy.run_path would swap it back under the feet of threads, atexit
    # handlers and pickle.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        if argv[0] == "-m":
            _start(["-m", *argv[2:]], os.getcwd())
            runpy._run_module_as_main(argv[1])  # type: ignore[attr-defined]  # the very call behind `python -m`
        elif pkgutil.get_importer(argv[0]):  # a folder or zip file that holds __main__.py
            _start(argv, os.path.abspath(argv[0]), required=True)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _start(argv, os.path.dirname(os.path.realpath(argv[0])))
            _run_script(os.path.abspath(argv[0]), main)
    except Exception as error:  # the program's own failure: report it as Python would, without our frames
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in ("aiter", "aiter_go"):
            print(NOT_PROVIDED, file=sys.stderr)
        raise SystemExit(1) from None


def _start(argv: list[str], folder: str, *, required: bool = False) -> None:
    sys.argv = list(argv)
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder  # in place of the one that Python added for our own command
    elif required:
        sys.path.insert(0, folder)
    install_as_aiter()


def _run_script(path: str, main: ModuleType) -> None:
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        raise _usage_error(f"can't open file {path!r}: {error.strerror}") from None
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _usage_error(message: str) -> SystemExit:
    print(f"aiter_go run: {message}", file=sys.stderr)
    return SystemExit(2)
