"""Times several ways to do one job against each other, with operands that are never in a cache.

copies = rotation([weight])
ours, theirs = compare([[partial(f, x, *c) for c in copies], [partial(g, x, *c) for c in copies]], x.device)
"""

import functools
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

Call = Callable[[], Any]
Side = Sequence[Call]  # one job, once on each copy of its operands

COLD_BYTES = 200_000_000
MIN_CALLS, MAX_CALLS = 20, 400  # in a graph
GRAPH_MS = 4.0  # long enough to hide the cost of launching a graph
REPLAY_BUDGET_MS = 50.0  # per side
MIN_REPLAYS, MAX_REPLAYS = 3, 21
SUSTAINED_MS = 400.0  # an H100 settles at its power limit within half of this
CPU_ROUNDS, CPU_BURST_SECONDS = 5, 0.06
TORCH_GRAIN = 32768  # the least elements for which torch takes a thread


class Timing(NamedTuple):
    microseconds: float  # per call
    result: Any  # of the last timed call


def total_bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def cold_bytes(device: torch.device) -> int:
    """How much data must pass between two uses of an operand for it to have left the caches."""
    if device.type == "cuda":
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        cache_bytes = max((1024 * int(size.read_text().strip("K\n")) for size in sizes), default=0)
    return max(COLD_BYTES, 2 * cache_bytes)


def rotation(tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The tensors and enough clones of them to stay cold, as far as one graph can use them."""
    count = min(math.ceil(cold_bytes(tensors[0].device) / total_bytes(*tensors)), MAX_CALLS)
    return [tensors, *([tensor.clone() for tensor in tensors] for _ in range(max(count, 2) - 1))]


def compare(
    sides: Sequence[Side],
    device: torch.device,
    *,
    rotate_results: bool = False,
    calls: int = 0,
    sustained: bool = False,
) -> list[Timing]:
    """The median time of each side. The sides take turns, so that all see the same clocks and temperature.

    With `rotate_results`, results stay alive for a whole rotation, so that the memory written is cold too. `calls`
    fixes the number in a graph, for jobs that are long in themselves. With `sustained`, each side has the GPU to
    itself until the clock has settled at what the card's power allows that side.
    """
    results: list[deque[Any]] = [deque(maxlen=len(side) if rotate_results else 1) for side in sides]
    if device.type == "cuda":
        times = _time_graphs(sides, results, device, calls, _replay_apart if sustained else _replay_in_turns)
    else:
        times = _time_calls(sides, results)
    return [Timing(statistics.median(samples), kept[-1]) for samples, kept in zip(times, results, strict=True)]


def calls_per_graph(wanted: int, copies: int) -> int:
    """A whole number of rotations, or a replay would start on operands that the previous one has just used."""
    rotations = math.ceil(min(max(wanted, MIN_CALLS), MAX_CALLS) / copies)
    return copies * min(rotations, max(MAX_CALLS // copies, 1))


def _time_graphs(
    sides: Sequence[Side],
    results: list[deque[Any]],
    device: torch.device,
    calls: int,
    replay: Callable[[Side, Call], list[list[float]]],
) -> list[list[float]]:
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the pools of earlier graphs cannot be freed once a capture has begun
        with torch.cuda.stream(_capture_stream(device)):
            first_calls = [side[0] for side in sides]
            run_between_events(first_calls)  # compiles kernels and makes cuBLAS's workspace
            wanted = math.ceil(GRAPH_MS / max(run_between_events(first_calls)))
            counts = [calls or calls_per_graph(wanted, len(side)) for side in sides]
            graphs = [_capture(*job) for job in zip(sides, counts, results, strict=True)]
            times_ms = replay([graph.replay for graph in graphs], first_calls[0])
    return [[1000 * ms / count for ms in times] for times, count in zip(times_ms, counts, strict=True)]


def _replay_in_turns(graphs: Side, lead_in: Call) -> list[list[float]]:
    round_ms = sum(run_between_events(graphs))  # uploads the graphs
    replays = min(max(int(REPLAY_BUDGET_MS * len(graphs) / round_ms), MIN_REPLAYS), MAX_REPLAYS)
    # An untimed call goes first, so that the host is ahead of the GPU when the first replay starts.
    times_ms = run_between_events([lead_in, *list(graphs) * replays])[1:]
    return [times_ms[i :: len(graphs)] for i in range(len(graphs))]


def _replay_apart(graphs: Side, lead_in: Call) -> list[list[float]]:
    halves = [math.ceil(SUSTAINED_MS / 2 / ms) for ms in run_between_events(graphs)]
    return [
        run_between_events([lead_in, *[graph] * 2 * half])[-half:] for graph, half in zip(graphs, halves, strict=True)
    ]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(side: Side, count: int, results: deque[Any]) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph() may run the garbage collector, which takes longer than all our replays.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        results.extend(call() for call in itertools.islice(itertools.cycle(side), count))
    finally:
        graph.capture_end()
    return graph


def run_between_events(calls: Sequence[Call]) -> list[float]:
    """Queues all the calls without waiting, and returns each one's milliseconds on the GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        call()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def _time_calls(sides: Sequence[Side], results: list[deque[Any]]) -> list[list[float]]:
    """As in a model, each call follows one of torch's parallel operators, after which its threads spin for a while."""
    other_work = torch.ones(TORCH_GRAIN * torch.get_num_threads()).neg_
    turns = [(itertools.cycle(side), kept, list[float]()) for side, kept in zip(sides, results, strict=True)]
    for _ in range(CPU_ROUNDS):
        for calls, kept, samples in turns:
            next(calls)()
            deadline = time.perf_counter() + CPU_BURST_SECONDS
            for call in itertools.islice(calls, MAX_CALLS):
                other_work()
                timing = time_on_host(call)
                samples.append(timing.microseconds)
                kept.append(timing.result)
                if time.perf_counter() > deadline:
                    break
    return [samples for _, _, samples in turns]


def time_on_host(call: Call) -> Timing:
    start = time.perf_counter()
    result = call()
    return Timing(1e6 * (time.perf_counter() - start), result)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
