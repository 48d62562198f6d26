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
from aiter_go._bench.operations import AWQ_GROUP, Operation
from aiter_go._bench.streams import random_bytes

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
    """Random weights [N, K] of all experts, of about 2^-6 in size. Any bytes are valid codes, so none is quantized."""

    def __init__(self, operation: Operation, shape: tuple[int, int, int], parts: int, like: Tensor) -> None:
        self.operation, self.shape, self.dtype = operation, shape, like.dtype
        count, n, k = shape
        draw = functools.partial(random_bytes, device=like.device)
        if operation.kind == "awq":
            groups = k // math.gcd(k, AWQ_GROUP)
            codes, zeros = (draw(count, rows, n // 2).view(torch.int32) for rows in (k, groups))
            self.plain = [codes, like.new_empty(count, groups, n).uniform_(2**-9, 2**-8), zeros]
        elif operation.kind == "nvfp4":
            scales = draw(count, n, k // 16, low=0x30, high=0x41).view(torch.float8_e4m3fn)  # 1/2 to 2
            overall = torch.empty(count, parts, device=like.device).uniform_(2**-8, 2**-7)
            self.plain = [draw(count, n, k // 2), scales, overall.squeeze(1)]
        else:
            self.plain = [draw(count, n, k // 2), draw(count, n, k // 32, low=118, high=122)]  # 2^-9 to 2^-6
        self.tensors = list(self.plain)
        if operation.shuffled:
            self.tensors[0] = aiter_go.shuffle_weight(self.plain[0])
            if operation.kind != "nvfp4":
                self.tensors[1] = aiter_go.e8m0_shuffle(self.plain[1].flatten(0, 1))
        self._decoded: dict[int, Tensor] = {}

    def weights(self, tensors: Sequence[Tensor]) -> aiter_go.ExpertWeights:
        """From `self.tensors`, or a copy of them."""
        if self.operation.kind == "nvfp4":
            return aiter_go.ExpertWeights(*tensors[:2], global_scale=tensors[2], shuffled=self.operation.shuffled)
        return aiter_go.ExpertWeights(*tensors, shuffled=self.operation.shuffled)

    def dense(self, tensors: Sequence[Tensor], expert: int) -> list[Tensor]:
        """Views of one expert's tensors, as `Operation.bind` takes them."""
        count, n, _ = self.shape
        if self.operation.kind == "awq":
            return [tensor[expert] for tensor in tensors]
        if self.operation.kind == "nvfp4":
            return [tensors[0][expert], tensors[1][expert], tensors[2].view(count, -1)[expert, 0]]
        codes, scales = tensors[0][expert], tensors[1].flatten(0, -2)[expert * n : (expert + 1) * n]
        return (
            [codes.view(n // 16, -1), scales.view(n // 32, -1)] if self.operation.kind == "fused" else [codes, scales]
        )

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        """In float64, with plain torch."""
        _, n, k = self.shape
        if expert not in self._decoded:  # without a global scale, 16 bits hold the weights exactly
            pieces = torch.arange(n, device=x.device).split(max(DECODED_AT_ONCE // k, 1))
            self._decoded[expert] = torch.cat([self._decode(expert, rows).to(self.dtype) for rows in pieces])
        x = check.round_to_mxfp4(x, "rceil") if self.operation.kind == "fused" else x.double()
        y = x @ self._decoded[expert].double().T
        if self.operation.kind != "nvfp4":
            return y
        overall = self.plain[2][expert].view(-1)
        return y * overall.repeat_interleave(n // len(overall))

    def _decode(self, expert: int, rows: Tensor) -> Tensor:
        codes, scales, *others = (tensor[expert] for tensor in self.plain)
        if self.operation.kind == "awq":
            return check.decode_awq(codes, scales, others[0], rows)
        return check.decode_fp4(codes, scales, rows)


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
