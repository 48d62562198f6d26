import argparse

from aiter_go import _dropin


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [ARGS ...]"
    if argv[:1] in (["-h"], ["--help"]):
        parser.print_help()
        return 0
    _dropin.run(argv)
    return 0
