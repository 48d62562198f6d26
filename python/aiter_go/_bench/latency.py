"""What single calls cost: in eager mode, and the first time."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from aiter_go._bench import timing
from aiter_go._bench.cases import Case, Measurement
from aiter_go._bench.operations import Operation
from aiter_go._bench.products import Layer, Product

ROUNDS = 7
CALLS = 100  # few enough that the driver's queue never fills and makes the host wait
FLUSH_BYTES = 1 << 30
GAP_SECONDS = 0.0005  # long enough for the Go runtime to fall asleep


@dataclass(frozen=True)
class HostTime(Product):
    """The time until an eager call returns, in a tight loop or after other work."""

    gaps: bool = False

    def burst(self, call: timing.Call) -> list[float]:
        timing.synchronize(self.device)
        samples = []
        for _ in range(CALLS // 4 if self.gaps else CALLS):
            resume = time.perf_counter() + GAP_SECONDS * self.gaps
            while time.perf_counter() < resume:  # sleeping would also time the core's waking
                pass
            samples.append(timing.time_on_host(call).microseconds)
        return samples

    def measure(self) -> Measurement:
        x, layer = self.operands()
        calls: list[timing.Call] = [layer.operation.bind(x, [layer.packed])[0], partial(torch.mm, x, layer.dense.T)]
        verdict = layer.judge(x, calls[0]())
        rounds = [[statistics.median(self.burst(call)) for call in calls] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        return Measurement(ours, {"torch.mm": theirs}, verdict, plan=layer.operation.describe(x, self.shape[1]))


@dataclass(frozen=True)
class OneColdCall(Product):
    """The GPU's time from before an eager call to after it, as GPU MODE's contests take it.

    Flushing L2 keeps the GPU busy while the host launches, so the host's time does not count.
    """

    def measure(self) -> Measurement:
        x, layer = self.operands()
        calls: list[timing.Call] = [layer.operation.bind(x, [layer.packed])[0], partial(torch.mm, x, layer.dense.T)]
        verdict = layer.judge(x, calls[0]())
        flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=self.device).zero_
        times_ms = timing.run_between_events([flush, calls[0], flush, calls[1]] * CALLS)
        ours, theirs = (1000 * statistics.median(times_ms[first::4]) for first in (1, 3))
        return Measurement(ours, {self.dtype: theirs}, verdict, plan=layer.operation.describe(x, self.shape[1]))


@dataclass(frozen=True)
class FirstCall(Case):
    """A shape's first call, in a new process with an empty cache.

    Starting torch takes seconds, so one process runs all of `shapes`. The first also pays for loading Go and NVRTC.
    """

    shapes: tuple[tuple[int, ...], ...]

    def measure(self) -> Measurement:
        return _first_calls(self.op, self.shapes, self.device, self.dtype)[self.shapes.index(self.shape)]


@functools.cache
def _first_calls(op: str, shapes: tuple[tuple[int, ...], ...], device: torch.device, dtype: str) -> list[Measurement]:
    layers = [Layer(op, n, k, device, dtype) for _, n, k in shapes]
    xs = [Case(op, shape, device, dtype).randn(shape[0], shape[2]) for shape in shapes]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tensors.pt")
        torch.save(
            [(x, [tensor.clone() for tensor in layer.packed]) for x, layer in zip(xs, layers, strict=True)], file
        )
        environment = os.environ | {"AITER_GO_CACHE_DIR": str(Path(folder, "cache"))}
        subprocess.run([sys.executable, "-m", __name__, op, file], env=environment, check=True)
        results = torch.load(file)
    return [
        Measurement(microseconds, {}, layer.judge(x, y), plan=layer.operation.describe(x, y.shape[1]))
        for x, layer, (microseconds, y) in zip(xs, layers, results, strict=True)
    ]


def _time_first_calls(op: str, file: str) -> None:
    """The new process: replaces the operands in the file by times and results."""
    results = []
    for x, packed in torch.load(file):
        timing.synchronize(x.device)
        start = time.perf_counter()
        y = Operation.named(op).bind(x, [packed])[0]()
        timing.synchronize(x.device)
        results.append((1e6 * (time.perf_counter() - start), y))
    torch.save(results, file)


if __name__ == "__main__":
    _time_first_calls(*sys.argv[1:])
