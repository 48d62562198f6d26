"""Times the cases that `refit -propose` prints, from standard input, and prints their rows for timings.csv."""

import csv
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

import aiter_go
from aiter_go import _plans
from aiter_go._bench import timing
from aiter_go._bench.mixtures import Mixture, Sizes
from aiter_go._bench.products import Layer

DEVICE = torch.device("cuda", 0)
timing.GRAPH_MS, timing.REPLAY_BUDGET_MS, timing.MIN_CALLS = 1.0, 5.0, 2  # ranking needs less care than publishing
layer_of, mixture_of = functools.cache(Layer), functools.cache(Mixture)


class Job(NamedTuple):
    op: str
    m: int
    n: int
    k: int
    per_token: int
    experts: int


class Subject(NamedTuple):
    compile: Callable[[str], object]
    calls: timing.Side


def dense(job: Job) -> Subject:
    layer, x = layer_of(job.op, job.n, job.k, DEVICE, "bf16"), torch.randn(job.m, job.k, device=DEVICE).bfloat16()
    options = layer.operation.options(x.dtype)
    return Subject(
        lambda plan: _plans.compile_layer(_plans.dense_layer(job.n, job.k, **options), job.m, DEVICE, plan),
        layer.operation.bind(x, layer.copies),
    )


def experts(job: Job) -> Subject:
    mixture = mixture_of(job.op, Sizes(job.experts, job.per_token, job.k, job.n // 2), DEVICE, "bf16")
    x = torch.randn(job.m, job.k, device=DEVICE).bfloat16()
    up, down = (stack.weights(stack.tensors) for stack in (mixture.up, mixture.down))
    layer = _plans.experts_layer(up, down, job.per_token, activation=aiter_go.Activation())
    return Subject(
        lambda plan: _plans.compile_layer(layer, job.m, DEVICE, plan),
        mixture.calls(x, mixture.routings("uniform", job.m)),
    )


def measure(cases: Iterable[list[str]]) -> None:
    out, card = csv.writer(sys.stdout, lineterminator="\n"), re.findall(r"\b[A-Z]\d00", torch.cuda.get_device_name())[0]
    queued = []
    for (op, *sizes), rows in itertools.groupby(cases, lambda row: row[:6]):
        job = Job(op, *map(int, sizes))
        queued.append((job, (experts if job.experts else dense)(job), [row[6] for row in rows]))
    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(subject.compile, plan) for _, subject, plans in queued for plan in plans]:
            future.result()
    for job, subject, plans in queued:
        results = []
        for plan in plans:
            with _plans.forced(plan):
                (measured,) = timing.compare([subject.calls], DEVICE)
            results.append((measured.result[1] if job.experts else measured.result).float())
            if not (results[-1] - results[0]).norm() < 0.01 * results[0].norm():
                print(f"{job}: {plan} and {plans[0]} give different results", file=sys.stderr)
            out.writerow([*job, plan, card, f"{measured.microseconds:.2f}"])
        sys.stdout.flush()


if __name__ == "__main__":
    measure(csv.reader(sys.stdin))
