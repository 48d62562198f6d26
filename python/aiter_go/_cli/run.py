import argparse
from multiprocessing import spawn
from typing import Any

from aiter_go import _dropin, install_in_transformers


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.usage = "%(prog)s [--transformers] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--transformers", action="store_true", help="open 4-bit checkpoints with aiter_go's layers")
    if argv[:1] in (["-h"], ["--help"]):
        parser.print_help()
        return 0
    if argv[:1] == ["--transformers"]:  # argparse would also take the program's options
        argv = argv[1:]
        try:
            _install_with_workers()
        except ImportError as error:
            parser.error(str(error))
    _dropin.run(argv)
    return 0


def _install_with_workers() -> None:
    """Also in the processes that multiprocessing spawns, where `transformers serve` loads its models."""
    install_in_transformers()
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "aiter_go": _InstalledWhenUnpickled()}


class _InstalledWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return _install_with_workers, ()
