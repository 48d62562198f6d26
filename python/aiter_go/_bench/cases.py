"""What every kind of measurement has in common."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aiter_go._bench.check import Verdict

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass
class Measurement:
    microseconds: float
    yardsticks: dict[str, float]  # microseconds by name; the ratio is to the fastest
    verdict: Verdict
    bytes: int | None = None  # that the job must move
    flops: int | None = None
    plan: str = ""
    read_microseconds: float | None = None  # of only reading the weights

    def as_json(self) -> dict[str, Any]:
        return {
            "us": self.microseconds,
            "yardstick_us": self.yardsticks,
            "speedup": min(self.yardsticks.values()) / self.microseconds if self.yardsticks else None,
            "gb_per_s": self.bytes and self.bytes / self.microseconds / 1e3,
            "tflop_per_s": self.flops and self.flops / self.microseconds / 1e6,
            "read_us": self.read_microseconds,
            "error": self.verdict.error if math.isfinite(self.verdict.error) else None,
            "plan": self.plan,
            "failure": None if self.verdict.correct else "WRONG RESULT",
        }


@dataclass(frozen=True)
class Case:
    """One row of the benchmark."""

    op: str
    shape: tuple[int, ...]
    device: torch.device
    dtype: str
    axes: str = field(default="M,N,K", init=False)

    def measure(self) -> Measurement:
        raise NotImplementedError

    def compile(self) -> None:
        """Has the row's kernels compiled. Many rows do so at once, before any is timed."""

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPES[self.dtype], device=self.device)
