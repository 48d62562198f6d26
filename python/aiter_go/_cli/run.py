import argparse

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
            install_in_transformers()
        except ImportError as error:
            parser.error(str(error))
    _dropin.run(argv)
    return 0
