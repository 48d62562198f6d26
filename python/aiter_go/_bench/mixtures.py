"""Random layers of experts, routings for them, and the float64 result."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import aiter_go
from aiter_go import _plans
from aiter_go._bench import check, timing
from aiter_go._bench.cases import DTYPES
from aiter_go._bench.formats import Shape, Weights
from aiter_go._bench.operations import Operation

OPERATIONS = {
    "mxfp4": Operation("mxfp4", True, "exact"),
    "mxfp4-plain": Operation("mxfp4", False, "exact"),
    "nvfp4": Operation("nvfp4", True, "exact"),
    "nvfp4-plain": Operation("nvfp4", False, "exact"),
    "awq": Operation("awq", False, "exact"),
    "fused": Operation("fused", True, "exact"),
}
DECODED_AT_ONCE = 2**24  # elements


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


class Routing(NamedTuple):
    ids: Tensor  # int32 [M, T]
    weights: Tensor  # fp32 [M, T]


def draw_routing(kind: str, tokens: int, sizes: Sizes) -> Routing:
    """Distinct experts for each token, on the CPU, and the same in every run.

    "uniform" favours none. "skewed" draws the expert of rank r in proportion to 1/r. "shared" is uniform, but gives
    every token's last slot to the last expert, with weight 1.
    """
    generator = torch.Generator().manual_seed(tokens)
    shared = int(kind == "shared")
    odds = torch.arange(1.0, sizes.experts - shared + 1) ** (-1 if kind == "skewed" else 0)
    ids = odds.expand(tokens, -1).multinomial(sizes.top_k - shared, generator=generator)
    weights = torch.rand(ids.shape, generator=generator).softmax(-1)
    return Routing(F.pad(ids, (0, shared), value=sizes.experts - 1).int(), F.pad(weights, (0, shared), value=1.0))


def disjoint_routings(routing: Routing, experts: int, most: int, device: torch.device) -> list[Routing]:
    """Up to `most` renumberings of one routing, no two of which share an expert."""
    used, ranks = routing.ids.unique(return_inverse=True)
    order = torch.randperm(experts, generator=torch.Generator().manual_seed(experts)).int()
    groups = order.split(len(used))[: min(experts // len(used), most)]
    return [Routing(group[ranks].to(device), routing.weights.to(device)) for group in groups]


class Stack:
    """Random weights [N, K] of all experts."""

    def __init__(self, operation: Operation, shape: Shape, parts: int, like: Tensor) -> None:
        self.operation, self.format, self.shape, self.dtype = operation, operation.format, shape, like.dtype
        self.plain = self.format.random_stack(shape, parts, like)
        self.tensors = self.format.shuffle(self.plain) if operation.shuffled else self.plain
        self._decoded: dict[int, Tensor] = {}

    def weights(self, tensors: Weights) -> aiter_go.ExpertWeights:
        """From `self.tensors`, or a copy of them."""
        return self.format.as_experts(tensors, self.operation.shuffled)

    def dense(self, tensors: Weights, expert: int) -> Weights:
        """Views of one expert's tensors, as `Operation.bind` takes them."""
        return self.operation.viewed(self.format.one_expert(tensors, self.shape, expert))

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        """In float64, with plain torch."""
        _, n, k = self.shape
        if expert not in self._decoded:  # without a global scale, 16 bits hold the weights exactly
            pieces = torch.arange(n, device=x.device).split(max(DECODED_AT_ONCE // k, 1))
            own = [tensor[expert] for tensor in self.plain]
            self._decoded[expert] = torch.cat([self.format.decode(own, rows).to(self.dtype) for rows in pieces])
        x = check.round_to_mxfp4(x, "rceil") if self.operation.kind == "fused" else x.double()
        return x @ self._decoded[expert].double().T * self.format.row_factors(self.plain, self.shape, expert)


class Mixture:
    """A layer of SiLU experts without biases, kept while the tokens vary."""

    def __init__(self, op: str, sizes: Sizes, device: torch.device, dtype: str) -> None:
        self.sizes, self.device, self.operation = sizes, device, OPERATIONS[op]
        like = torch.empty(0, dtype=DTYPES[dtype], device=device)
        self.up = Stack(self.operation, (sizes.experts, 2 * sizes.inner, sizes.hidden), 2, like)
        self.down = Stack(self.operation, (sizes.experts, sizes.hidden, sizes.inner), 1, like)
        self.expert_bytes = timing.total_bytes(*self.up.plain, *self.down.plain) // sizes.experts

    @functools.cached_property
    def copies(self) -> list[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """Of the tensors of `up` and of `down`."""
        split = len(self.up.tensors)
        return [(copy[:split], copy[split:]) for copy in timing.rotation([*self.up.tensors, *self.down.tensors])]

    @functools.cached_property
    def bf16_copies(self) -> list[Sequence[Tensor]]:
        shapes = self.up.shape, self.down.shape
        return timing.rotation([torch.randn(shape, dtype=torch.bfloat16, device=self.device) for shape in shapes])

    def routings(self, kind: str, tokens: int) -> list[Routing]:
        """A few tokens read a few experts. These routings, on each of the copies, read enough to stay cold."""
        routing = draw_routing(kind, tokens, self.sizes)
        read_bytes = len(routing.ids.unique()) * self.expert_bytes * len(self.copies)
        most = min(math.ceil(timing.cold_bytes(self.device) / read_bytes), timing.MAX_CALLS // len(self.copies))
        return disjoint_routings(routing, self.sizes.experts, max(most, 1), self.device)

    def bind(self, x: Tensor, up: Sequence[Tensor], down: Sequence[Tensor], routing: Routing) -> timing.Call:
        """A call that returns the routing and the layer's result, for `judge`."""
        weights = self.up.weights(up), self.down.weights(down)
        w4a4 = self.operation.kind == "fused"
        return lambda: (routing, aiter_go.fused_experts(x, *weights, *routing, quantize_activations=w4a4))

    def describe(self, tokens: int) -> str:
        up, down = (stack.weights(stack.tensors) for stack in (self.up, self.down))
        layer = _plans.experts_layer(up, down, self.sizes.top_k, dtype=self.up.dtype)
        return _plans.describe_layer(layer, tokens, self.device)

    def calls(self, x: Tensor, routings: Sequence[Routing]) -> list[timing.Call]:
        return [self.bind(x, *copy, routing) for routing in routings for copy in self.copies]

    def judge(self, x: Tensor, routing: Routing, y: Tensor) -> check.Verdict:
        rows = check.sample(len(x), x.device)
        x, ids, weights = x[rows], routing.ids[rows], routing.weights[rows]
        terms = x.new_zeros((*ids.shape, x.shape[1]), dtype=torch.float64)
        for expert, (tokens, slots) in by_expert(ids):
            gate, up = self.up.multiply(x[tokens], expert).chunk(2, -1)
            inner = (F.silu(gate) * up).to(x.dtype)
            terms[tokens, slots] = self.down.multiply(inner, expert) * weights[tokens, slots, None]
        return check.judge_experts(y[rows], terms, quantized=self.operation.kind == "fused")


def by_expert(ids: Tensor) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
    """Each expert in use, with its tokens and their slots."""
    for expert in ids.unique().tolist():
        yield expert, torch.where(ids == expert)


latest_mixture = functools.lru_cache(maxsize=1)(Mixture)
