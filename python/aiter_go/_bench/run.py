"""Runs cases and keeps their rows."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from aiter_go._bench import model
from aiter_go._bench.cases import Case
from aiter_go._bench.mixtures import latest_mixture
from aiter_go._bench.products import latest_layer
from aiter_go._bench.report import Row

MAX_COMPILING = 12  # each holds a layer's weights


def measure(cases: Sequence[tuple[str, Case]]) -> Iterator[Row]:
    """A row for each case, with its set's name. A case that fails gets a row that says why."""
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_COMPILING)) as pool:
        list(pool.map(_compile, [case for _, case in cases if case.device.type == "cuda"]))
    for name, case in cases:
        row = {"set": name, "op": case.op, "dtype": case.dtype, "axes": case.axes, "shape": list(case.shape)}
        try:
            torch.manual_seed(0)
            row |= case.measure().as_json()
        except Exception as error:
            row["failure"] = f"{type(error).__name__}: {error}"
        yield row
    latest_layer.cache_clear()
    latest_mixture.cache_clear()
    model.release()


def _compile(case: Case) -> None:
    with contextlib.suppress(Exception):  # the timed run meets the same error, and reports it
        case.compile()
