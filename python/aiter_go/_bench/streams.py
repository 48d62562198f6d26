"""Operators that are bound by memory, against only moving their bytes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import aiter_go
from aiter_go import _plans
from aiter_go._bench import check, timing
from aiter_go._bench.cases import Case, Measurement
from aiter_go._bench.formats import AWQ_GROUP, random_bytes
from aiter_go.ops.triton.activation import act_mul_and_mxfp4_quant
from aiter_go.ops.triton.quant import fused_rms_mxfp4_quant

QUANTIZERS = ("quantize", "quantize-shuffle", "rms", "rms-shuffle", "silu", "silu-shuffle")
EPSILON = 1e-6


def read(*tensors: Tensor) -> Any:
    """Reads contiguous tensors, and does as little else as can be."""
    if tensors[0].is_cuda:
        return _plans.read(*tensors)
    return [tensor.view(torch.uint8).amax() for tensor in tensors]


@dataclass(frozen=True)
class Quantizer(Case):
    """K is the width that is quantized, so the gated quantizer reads 2K."""

    axes: str = field(default="M,K", init=False)

    def operands(self) -> tuple[Tensor, Tensor]:
        m, k = self.shape
        return self.randn(m, 2 * k if self.op.startswith("silu") else k), self.randn(k)

    def run(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        shuffle = self.op.endswith("shuffle")
        if self.op.startswith("rms"):
            return fused_rms_mxfp4_quant(x, weight, EPSILON, shuffle=shuffle, scale_shuffle_padding=shuffle)[0]
        if self.op.startswith("silu"):
            return act_mul_and_mxfp4_quant(x, "silu", shuffle=shuffle, scale_shuffle_padding=shuffle)
        return aiter_go.quantize(x, shuffle=shuffle)

    def compile(self) -> None:
        self.run(*self.operands())

    def judge(self, x: Tensor, weight: Tensor, q: Tensor, scale: Tensor) -> check.Verdict:
        m, k = self.shape
        rows = check.sample(m, self.device)
        want = x[rows].double()
        if self.op.startswith("rms"):
            want = want * (want.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight
        elif self.op.startswith("silu"):
            want = F.silu(want[:, :k]) * want[:, k:]
        if self.op.endswith("shuffle"):
            scale = aiter_go.e8m0_unshuffle(scale, m, -(-k // 32))
        # The fused quantizers round an fp32 value, which now and then lies across a boundary from the float64 one.
        may_differ = 0.0 if self.op.startswith("quantize") else 1e-3
        return check.judge_equal(check.decode_fp4(q, scale, rows), check.round_to_mxfp4(want), may_differ)

    def measure(self) -> Measurement:
        x, weight = self.operands()
        moved = timing.total_bytes(x, *self.run(x, weight))
        inputs = timing.rotation([x])
        yardsticks: dict[str, timing.Side]
        if x.is_cuda:
            # A copy reads and writes, so it takes half the bytes. The driver's copy is not always the fastest one.
            halves = timing.rotation([random_bytes(moved // 32 * 16, device=self.device).view(torch.int32)])
            yardsticks = {
                "memcpy": [half.clone for (half,) in halves],
                "copy kernel": [half.neg for (half,) in halves],
            }
        else:
            yardsticks = {"clone": [copy.clone for (copy,) in inputs]}
        side = [partial(self.run, copy, weight) for (copy,) in inputs]
        ours, *theirs = timing.compare([side, *yardsticks.values()], self.device, rotate_results=True)
        times = {name: other.microseconds for name, other in zip(yardsticks, theirs, strict=True)}
        return Measurement(ours.microseconds, times, self.judge(x, weight, *ours.result), bytes=moved)


@dataclass(frozen=True)
class Gemv(Case):
    """NVFP4 as the GPU MODE contest poses it: batches on the last axis, and the vector padded to 128 rows."""

    axes: str = field(default="M,K,L", init=False)

    def operand(self, rows: int) -> tuple[Tensor, Tensor]:
        _, k, batches = self.shape
        scale = random_bytes(batches, rows, k // 16, device=self.device, low=0x20, high=0x39)  # 1/8 to 1
        return random_bytes(batches, rows, k // 2, device=self.device), scale.view(torch.float8_e4m3fn)

    @staticmethod
    def bind(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor) -> timing.Call:
        return partial(aiter_go.nvfp4_gemv, *(tensor.permute(1, 2, 0) for tensor in (a, b, sfa, sfb)))

    def compile(self) -> None:
        self.bind(*self.operand(self.shape[0]), *self.operand(128))()

    def measure(self) -> Measurement:
        m, _, batches = self.shape
        (a, sfa), (b, sfb) = self.operand(m), self.operand(128)
        copies = timing.rotation([a, sfa])
        sides: list[timing.Side] = [
            [self.bind(q, scale, b, sfb) for q, scale in copies],
            [partial(read, *copy) for copy in copies],
        ]
        ours, reading = timing.compare(sides, self.device)

        rows = check.sample(m, self.device)
        verdicts = [
            check.judge_product(
                ours.result[rows, :, i], check.decode_fp4(a[i], sfa[i], rows), check.decode_fp4(b[i], sfb[i], rows[:1])
            )
            for i in range(batches)
        ]
        worst = max(verdicts, key=lambda verdict: (not verdict.correct, verdict.error))
        return Measurement(ours.microseconds, {"read": reading.microseconds}, worst, bytes=timing.total_bytes(a, sfa))


@dataclass(frozen=True)
class AwqDequantize(Case):
    axes: str = field(default="K,N", init=False)

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        k, n = self.shape
        qweight, qzeros = (random_bytes(r, n // 2, device=self.device).view(torch.int32) for r in (k, k // AWQ_GROUP))
        return qweight, self.randn(k // AWQ_GROUP, n), qzeros

    def compile(self) -> None:
        aiter_go.awq_dequantize(*self.operands())

    def measure(self) -> Measurement:
        awq = self.operands()
        out = self.randn(*self.shape)
        sides = [
            [partial(aiter_go.awq_dequantize, *copy) for copy in timing.rotation(awq)],
            [partial(copy.fill_, 1.0) for (copy,) in timing.rotation([out])],
        ]
        ours, fill = timing.compare(sides, self.device, rotate_results=True)
        columns = check.sample(self.shape[1], self.device)
        verdict = check.judge_equal(ours.result[:, columns].T, check.decode_awq(*awq, columns))
        return Measurement(
            ours.microseconds, {"fill_": fill.microseconds}, verdict, bytes=timing.total_bytes(out, *awq)
        )
