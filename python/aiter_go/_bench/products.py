"""Matrix products against torch's."""

import functools
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from aiter_go._bench import check, timing
from aiter_go._bench.cases import DTYPES, Case, Measurement
from aiter_go._bench.operations import W4A4, Operation
from aiter_go._bench.streams import read


class Layer:
    """Random weights for one operation, and the same for torch, kept while M varies."""

    def __init__(self, op: str, n: int, k: int, device: torch.device, dtype: str) -> None:
        self.operation = Operation.named(op)
        self.dtype = dtype
        self.dense = torch.randn(n, k, dtype=DTYPES[dtype], device=device)
        self.columns = check.sample(n, device)
        self.packed, self.decoded = self.operation.pack(self.dense, self.columns)

    @cached_property
    def copies(self) -> list:
        return timing.rotation(self.packed)

    @cached_property
    def dense_copies(self) -> dict[str, list[Tensor]]:
        """As [K,N] views, by dtype. On some CPUs torch is faster in fp32."""
        dtypes = [self.dtype] if self.dense.is_cuda else [self.dtype, "fp32"]
        return {name: [w.T for (w,) in timing.rotation([self.dense.to(DTYPES[name])])] for name in dtypes}

    @cached_property
    def read_microseconds(self) -> float:
        side = [partial(read, codes, scales) for codes, scales, *_ in self.copies]
        return timing.compare([side], self.dense.device)[0].microseconds

    def judge(self, x: Tensor, y: Tensor) -> check.Verdict:
        rows = check.sample(len(x), x.device)
        decoded_x = self.operation.decode_activations(x[rows])
        precision = self.operation.precision
        rounds_x = precision == "fp8" and self.operation.kind not in W4A4
        return check.judge_product(y[rows][:, self.columns], decoded_x, self.decoded, precision, rounds_x)


latest_layer = functools.lru_cache(maxsize=1)(Layer)


@dataclass(frozen=True)
class Product(Case):
    with_read: bool = False
    sustained: bool = False

    def operands(self) -> tuple[Tensor, Layer]:
        m, n, k = self.shape
        return self.randn(m, k), latest_layer(self.op, n, k, self.device, self.dtype)

    def compile(self) -> None:
        m, n, k = self.shape
        layer = Layer(self.op, n, k, self.device, self.dtype)
        layer.operation.bind(self.randn(m, k), [layer.packed])[0]()

    def measure(self) -> Measurement:
        m, n, k = self.shape
        x, layer = self.operands()
        sides = [layer.operation.bind(x, layer.copies)]
        for name, weights in layer.dense_copies.items():
            dense_x = x.to(DTYPES[name])
            sides.append([partial(torch.mm, dense_x, w) for w in weights])
        ours, *theirs = timing.compare(sides, self.device, sustained=self.sustained)

        weight_bytes = timing.total_bytes(*layer.packed)
        warm = weight_bytes * len(layer.copies) < timing.cold_bytes(self.device)
        return Measurement(
            ours.microseconds,
            {name: side.microseconds for name, side in zip(layer.dense_copies, theirs, strict=True)},
            layer.judge(x, ours.result),
            bytes=weight_bytes + timing.total_bytes(x, ours.result),
            flops=2 * m * n * k,
            plan=layer.operation.describe(x, n) + " (weights too small to keep out of the cache)" * warm,
            read_microseconds=layer.read_microseconds if self.with_read else None,
        )
