import argparse
import contextlib
import importlib.metadata
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aiter_go._bench import random_models
from aiter_go._bench.engines import COLUMNS, Engine, Load
from aiter_go._bench.random_models import FLOAT, SHAPES
from aiter_go._cli.options import size
from aiter_go._formats import FORMATS

_LINE = "{:<24}{:<10}" + "{:>10}" * len(COLUMNS) + "  {}"


class Case(NamedTuple):
    shape: str
    format: str
    quantization: str | None  # vLLM's option


Result = dict[str, Any] | RuntimeError


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    add = parser.add_argument
    formats = ", ".join([*FORMATS, FLOAT])
    add("models", nargs="+", metavar="SHAPE[:FORMAT,...]", help=f"shapes: {', '.join(SHAPES)}; formats: {formats}")
    add("--together", action="store_true", help="start all engines at once, if they fit, and time them in turn")
    add("--repeats", type=size, default=Load().repeats, help="of each timing, of which the best counts")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--logs", type=Path, metavar="FOLDER", help="an existing folder that keeps the engines' logs")
    args = parser.parse_args(argv)
    try:
        cases = list(dict.fromkeys(case for word in args.models for case in _cases(word)))
        if not isinstance(args.engine, dict):
            raise ValueError(f"--engine got {args.engine!r}, expected a JSON object")
        if args.logs and not args.logs.is_dir():
            raise ValueError(f"--logs got {str(args.logs)!r}, expected a folder")
        if not torch.cuda.is_available():
            raise ValueError("torch finds no CUDA device, which the engines need")
        version = importlib.metadata.version("vllm")
    except (ValueError, importlib.metadata.PackageNotFoundError) as error:
        parser.error(str(error))

    load = Load(repeats=args.repeats)
    print(f"{torch.cuda.get_device_name()}; vLLM {version}; tokens a second")
    print(_LINE.format("model", "engine", *COLUMNS, "layers"), flush=True)
    results: dict[Case, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        for group in [cases] if args.together else [[case] for case in cases]:
            for case, result in _run(group, Path(folder), load, args.engine, args.logs or Path(folder)):
                results[case] = result
                _print(case, result)
    _print_ratios({case: result for case, result in results.items() if isinstance(result, dict)})
    return int(any(isinstance(result, RuntimeError) for result in results.values()))


def _cases(word: str) -> Iterator[Case]:
    shape, _, formats = word.partition(":")
    if shape not in SHAPES:
        raise ValueError(f"the shape is {shape!r}, expected one of {', '.join(SHAPES)}")
    for format in formats.split(",") if formats else [SHAPES[shape].format]:
        if format not in (*FORMATS, FLOAT):
            raise ValueError(f"the format is {format!r}, expected one of {', '.join([*FORMATS, FLOAT])}")
        yield Case(shape, format, None)
        if format != FLOAT:
            yield Case(shape, format, "aiter_go")


def _run(
    cases: list[Case], root: Path, load: Load, options: dict[str, Any], logs: Path
) -> Iterator[tuple[Case, Result]]:
    folders = {case: root / f"{case.shape}-{case.format}" for case in cases}
    with contextlib.ExitStack() as stack:
        engines = {}
        for case, folder in folders.items():  # first, so that they import vLLM while the checkpoints are written
            log = logs / f"{folder.name}-{case.quantization or 'stock'}.log"
            engines[case] = Engine(folder, case.quantization, load, options, log)
            stack.callback(engines[case].stop)
        for folder in _written(folders):
            for case in cases:
                if folders[case] == folder:
                    with contextlib.suppress(RuntimeError):  # `wait` raises it again
                        engines[case].start()
        layers = {}
        for case, engine in engines.items():
            try:
                layers[case] = engine.wait()
            except RuntimeError as error:
                yield case, error
        for case in layers:
            try:
                yield case, engines[case].measure() | {"layers": layers[case]}
            except RuntimeError as error:
                yield case, error


def _written(folders: dict[Case, Path]) -> Iterator[Path]:
    """Each folder, once it holds its checkpoint. Other processes write them, and give their GPU memory back."""
    wanted = {folder: case for case, folder in folders.items()}
    yield from [folder for folder in wanted if folder.exists()]
    with ProcessPoolExecutor(len(wanted), multiprocessing.get_context("spawn")) as pool:
        jobs = {}
        for folder, case in wanted.items():
            if not folder.exists():
                folder.mkdir()
                jobs[pool.submit(random_models.write, SHAPES[case.shape], case.format, folder)] = folder
        for job in as_completed(jobs):
            job.result()
            yield jobs[job]


def _print(case: Case, result: Result) -> None:
    model, engine = f"{case.shape} {case.format}", case.quantization or "stock"
    if isinstance(result, RuntimeError):
        print(f"{model}, {engine}: FAILED\n{result}", file=sys.stderr, flush=True)
    else:
        layers = ", ".join(f"{count} {name}" for name, count in result["layers"].items())
        print(_LINE.format(model, engine, *(f"{result[column]:.0f}" for column in COLUMNS), layers), flush=True)


def _print_ratios(results: dict[Case, dict[str, Any]]) -> None:
    print("\naiter_go's speed-up")
    for case, ours in results.items():
        for name, format in {"stock": case.format, FLOAT: FLOAT}.items():
            if case.quantization and (theirs := results.get(Case(case.shape, format, None))):
                ratios = (f"{ours[column] / theirs[column]:.2f}x" for column in COLUMNS)
                print(_LINE.format(f"{case.shape} {case.format}", f"vs {name}", *ratios, "").rstrip())
