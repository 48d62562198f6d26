"""A whole layer of experts, against its products alone or against reading its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aiter_go._bench import timing
from aiter_go._bench.cases import Case, Measurement
from aiter_go._bench.mixtures import Mixture, Routing, Sizes, by_expert, draw_routing, latest_mixture
from aiter_go._bench.streams import read

LONG_FLOPS = 50e9  # a tenth of a millisecond or more, so one rotation fills a graph


def one_after_another(calls: Sequence[timing.Call]) -> Any:
    return [call() for call in calls][-1]


def offsets(routing: Routing, experts: int) -> Tensor:
    """Where each expert's rows end, once they are sorted."""
    return routing.ids.flatten().bincount(minlength=experts).cumsum(0).int()


def grouped_mm_calls(mixture: Mixture, routings: Sequence[Routing]) -> list[timing.Call]:
    """The two bf16 products on sorted rows: no sorting, activation or sum."""
    widths, slots = (mixture.sizes.hidden, mixture.sizes.inner), routings[0].ids.numel()
    rows = [torch.randn(slots, width, dtype=torch.bfloat16, device=mixture.device) for width in widths]

    def products(weights: Sequence[Tensor], ends: Tensor) -> list[Tensor]:
        return [torch._grouped_mm(x, w.mT, offs=ends) for x, w in zip(rows, weights, strict=True)]

    ends = [offsets(routing, mixture.sizes.experts) for routing in routings]
    return [partial(products, weights, each) for each in ends for weights in mixture.bf16_copies]


def dense_calls(mixture: Mixture, x: Tensor, routings: Sequence[Routing]) -> list[timing.Call]:
    """Our own two products for each expert in use, on rows that are gathered already."""
    inner = torch.randn(len(x), mixture.sizes.inner, dtype=x.dtype, device=x.device)

    def products(copy: Sequence[Sequence[Tensor]], routing: Routing) -> list[timing.Call]:
        return [
            mixture.operation.bind(rows[tokens], [stack.dense(tensors, expert)])[0]
            for expert, (tokens, _) in by_expert(routing.ids)
            for rows, stack, tensors in zip((x, inner), (mixture.up, mixture.down), copy, strict=True)
        ]

    return [partial(one_after_another, products(copy, routing)) for routing in routings for copy in mixture.copies]


def read_calls(mixture: Mixture, used: int, turns: int) -> list[timing.Call]:
    """Reads as many bytes as `used` experts hold, as one array."""
    arrays = [torch.cat([tensor.view(torch.uint8).flatten() for tensor in (*up, *down)]) for up, down in mixture.copies]
    size = used * mixture.expert_bytes // 16 * 16
    return [partial(read, array[turn * size : (turn + 1) * size]) for turn in range(turns) for array in arrays]


def time_layer(sides: Sequence[timing.Side], tokens: int, mixture: Mixture) -> list[timing.Timing]:
    is_long = flops(tokens, mixture.sizes) >= LONG_FLOPS
    return timing.compare(sides, mixture.device, calls=max(len(sides[0]), 4) if is_long else 0)


def flops(tokens: int, sizes: Sizes) -> int:
    return 6 * tokens * sizes.top_k * sizes.hidden * sizes.inner


@dataclass(frozen=True)
class ExpertLayer(Case):
    routing: str
    against_reading: bool = False
    axes: str = field(default="M,E,T,H,I", init=False)

    def compile(self) -> None:
        tokens, sizes = self.shape[0], Sizes(*self.shape[1:])
        mixture = Mixture(self.op, sizes, self.device, self.dtype)
        routing = Routing(*(tensor.to(self.device) for tensor in draw_routing(self.routing, tokens, sizes)))
        mixture.bind(self.randn(tokens, sizes.hidden), mixture.up.tensors, mixture.down.tensors, routing)()

    def measure(self) -> Measurement:
        tokens, sizes = self.shape[0], Sizes(*self.shape[1:])
        mixture = latest_mixture(self.op, sizes, self.device, self.dtype)
        x, routings = self.randn(tokens, sizes.hidden), mixture.routings(self.routing, tokens)
        used = len(routings[0].ids.unique())
        if self.against_reading:
            name, yardstick = "read", read_calls(mixture, used, len(routings))
        elif x.is_cuda:
            name, yardstick = "grouped_mm", grouped_mm_calls(mixture, routings)
        else:
            name, yardstick = "dense", dense_calls(mixture, x, routings)
        ours, theirs = time_layer([mixture.calls(x, routings), yardstick], tokens, mixture)
        return Measurement(
            ours.microseconds,
            {name: theirs.microseconds},
            mixture.judge(x, *ours.result),
            bytes=used * mixture.expert_bytes + 2 * x.nbytes,
            flops=flops(tokens, sizes) if name == "grouped_mm" else None,
            plan=f"{used} experts in use; {mixture.describe(tokens)}",
        )
