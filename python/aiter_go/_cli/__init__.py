"""`python -m aiter_go COMMAND`. Each command is a module here, with `main(parser, argv) -> exit status`."""

import argparse
import importlib
import importlib.metadata
import sys

COMMANDS = {
    "run": "run a script or module with `import aiter` resolving to aiter_go",
    "info": "report the back ends, cards, NVRTC and kernel cache",
    "bench": "time and check the operators against torch",
    "bench-vllm": "time vLLM with and without aiter_go, on random weights",
    "quantize": "write a 4-bit checkpoint of a model",
    "evaluate": "give a model's perplexity on a text, and its distance from the float model",
    "generate": "generate text with a 4-bit model",
    "chat": "hold a conversation with a 4-bit model",
}


def version() -> str:
    try:
        return importlib.metadata.version("aiter_go")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m aiter_go", description="4-bit matrix products for PyTorch.")
    parser.add_argument("--version", action="version", version=f"aiter_go {version()}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    # A command parses its own arguments: `run` must pass a script's options on, and only one module is imported.
    command = parser.parse_args(argv[:1]).command
    try:
        return importlib.import_module(f"{__name__}.{command.replace('-', '_')}").main(parsers[command], argv[1:])
    except KeyboardInterrupt:
        if command == "run":  # where the script was is the script's to show
            raise
        print(f"{parsers[command].prog}: interrupted", file=sys.stderr)
        return 130
