import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from aiter_go import _native
from aiter_go._bench import operations, report, run, sets
from aiter_go._bench.cases import Case
from aiter_go._cli import info
from aiter_go._cli.options import choose_device, size

STDOUT = Path("-")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    add_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    try:
        check_outputs(args)
        results, rows = load(args.load) if args.load else start(args)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    table = sys.stderr if args.json == STDOUT else sys.stdout
    print(results["machine"], file=table)
    for line in report.table(rows):
        print(line, file=table, flush=True)
        if args.json not in (None, STDOUT):
            save(results, args.json)  # as it goes, so that a run that is killed keeps its rows
    if args.json == STDOUT:
        print(json.dumps(results, indent=1))
    if args.plot:
        from aiter_go._bench import plot

        try:
            plot.draw(results["rows"], results["machine"], args.plot)
        except ValueError as error:
            parser.error(str(error))
    return int(any(row["failure"] for row in results["rows"]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "sets:\n" + "\n".join(f"  {name:<17}{text}" for name, text in sets.SETS.items())
    add = parser.add_argument
    add(
        "sets",
        nargs="*",
        metavar="SET",
        help="a set's name or M,N,K, optionally followed by :OP,OP (default: contest and decode; on a CPU, cpu)",
    )
    add("--op", type=lambda text: text.split(","), default=(), metavar="OP,...", help=", ".join(operations.NAMES))
    add("--dtype", choices=["bf16", "fp16"], help="of activations and results (default: bf16)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--m", type=sizes, default=(), metavar="M,...", help="other M for layers, sweep, experts and model")
    add("--layer", type=layer, action="append", default=[], metavar="N,K", help="other layers for the first two")
    add(
        "--mixture",
        type=mixture,
        action="append",
        default=[],
        metavar="NAME",
        help=f"a layer for experts: {', '.join(sets.MIXTURES)}, or E,T,H,I. It and --layer are repeatable",
    )
    add("--threads", type=size, help="CPU threads, for torch and aiter_go alike")
    add("--instruction-set", metavar="NAME", help="for aiter_go on the CPU: one of those that `info` lists")
    add("--json", type=Path, nargs="?", const=STDOUT, metavar="FILE.json", help="write JSON (default: to stdout)")
    add("--plot", type=Path, metavar="FILE", help="draw the set sweep as .svg or .png; needs matplotlib")
    add("--load", type=Path, metavar="FILE.json", help="print or plot a saved run, and time nothing")


def sizes(text: str) -> tuple[int, ...]:
    return tuple(map(size, text.split(",")))


def layer(text: str) -> tuple[int, int]:
    n, k = sizes(text)
    return n, k


def mixture(text: str) -> tuple[int, ...]:
    experts, top_k, hidden, inner = found = sets.MIXTURES.get(text) or sizes(text)
    if top_k > experts or hidden % 32 or inner % 32:
        raise argparse.ArgumentTypeError(f"got {text}, expected T of at most E, and H and I in multiples of 32")
    return found


def check_outputs(args: argparse.Namespace) -> None:
    """Before the run, so that its time is not lost."""
    for option, file, suffixes in (("--json", args.json, [".json"]), ("--plot", args.plot, [".svg", ".png"])):
        if file and (option, file) != ("--json", STDOUT):
            if file.suffix not in suffixes:
                raise ValueError(f"{option} got {str(file)!r}, expected a file that ends in {' or '.join(suffixes)}")
            if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
                raise ValueError(f"{option} got {str(file)!r}, which cannot be written")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: install it, or save with --json and draw elsewhere with --load")
    if args.load and args.sets:
        raise ValueError("--load times nothing, so it takes no sets")


def start(args: argparse.Namespace) -> tuple[dict[str, Any], Iterator[report.Row]]:
    """The results, and the rows, which are measured and added to the results as they are asked for."""
    device = choose_device(args.device)
    selection = sets.Selection(device, args.op, args.dtype, args.m, args.layer, args.mixture)
    words = args.sets or (["sweep"] if args.plot else ["cpu"] if device.type == "cpu" else ["contest", "decode"])
    cases: list[tuple[str, Case]] = [case for word in words for case in selection.cases(word)]
    if args.threads:
        torch.set_num_threads(args.threads)
    _native.force_instruction_set(args.instruction_set or "")

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else info.describe_cpu(args.instruction_set)
    results: dict[str, Any] = {"machine": f"{name}; torch {torch.__version__}", **info.versions(), "rows": []}

    def rows() -> Iterator[report.Row]:
        for row in run.measure(cases):
            results["rows"].append(row)
            yield row

    return results, rows()


def load(file: Path) -> tuple[dict[str, Any], Iterator[report.Row]]:
    try:
        results = json.loads(file.read_bytes())
        list(report.table(results["rows"]))
        return {**results, "machine": str(results["machine"])}, iter(results["rows"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is not a run saved by --json ({type(error).__name__}: {error})") from None


def save(results: dict[str, Any], file: Path) -> None:
    temporary = file.with_name(f"{file.name}.{os.getpid()}.tmp")
    temporary.write_text(json.dumps(results, indent=1))
    temporary.replace(file)
