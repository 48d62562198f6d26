"""A whole model's decoding step and prefill, compiled and in one CUDA graph, against the same model in 16 bits."""

import copy
import functools
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import aiter_go
from aiter_go._bench import check, timing
from aiter_go._bench.cases import DTYPES, Case, Measurement
from aiter_go._bench.llama import Block, Llama, Size, Step

OPS = ("mxfp4", "nvfp4", "awq", "fused")
# Compiled code rounds less often than eager code. In W4A4, that moves some activations by a whole code.
TOLERANCE, TOLERANCE_W4A4 = 0.05, 0.3


@functools.lru_cache(maxsize=2)
def _model(size: Size, device: torch.device, dtype: str, op: str | None) -> Llama:
    if op is None:
        return Llama(size, device=device, dtype=DTYPES[dtype]).requires_grad_(False)
    model, w4a4 = copy.deepcopy(_model(size, device, dtype, None)), op == "fused"
    return aiter_go.quantize_model(model, "mxfp4" if w4a4 else op, activations=w4a4, skip="lm_head", verbose=False)


def release() -> None:
    _model.cache_clear()


@dataclass(frozen=True)
class ModelStep(Case):
    size: Size
    axes: str = field(default="tokens", init=False)

    @torch.no_grad()
    def measure(self) -> Measurement:
        (tokens,) = self.shape
        ours, theirs = (_model(self.size, self.device, self.dtype, op) for op in (self.op, None))
        steps = [Step(model, tokens, self.size.context if tokens == 1 else tokens) for model in (ours, theirs)]
        compiled = torch.compile(Block.forward, fullgraph=True, dynamic=False)
        with torch._dynamo.config.patch(recompile_limit=2 * (len(OPS) + 1)):
            fast, dense = timing.compare([[partial(step, compiled)] for step in steps], self.device, calls=1)

        # The products are judged against float64 in the other sets. Here, the compiled and replayed step is judged.
        error = check.judge_equal(fast.result[1], steps[0](Block.forward, blocks=1)[1].double()).error
        verdict = check.Verdict(error < (TOLERANCE_W4A4 if self.op == "fused" else TOLERANCE), error)
        held, full = (timing.total_bytes(*model.state_dict().values()) for model in (ours, theirs))
        notes = [
            f"{1e6 * tokens / fast.microseconds:.0f} against {1e6 * tokens / dense.microseconds:.0f} tokens/s",
            f"weights {held / 1e9:.3g} of {full / 1e9:.3g} GB ({held / full:.1%})",
            "us of one layer: " + ", ".join(self._profile(name, ours, theirs) for name in ("q", "k", "gate", "down")),
        ]
        flops = 2 * tokens * sum(weight.numel() for weight in theirs.blocks.parameters())
        read = held - ours.embed_tokens.weight.nbytes
        return Measurement(fast.microseconds, {self.dtype: dense.microseconds}, verdict, read, flops, "; ".join(notes))

    def _profile(self, name: str, *models: Llama) -> str:
        """One of the four shapes of layer, on its own."""
        sides: list[list[Any]] = [[getattr(block, f"{name}_proj") for block in model.blocks] for model in models]
        x = self.randn(*self.shape, sides[0][0].in_features)
        ours, theirs = timing.compare([[partial(layer, x) for layer in side] for side in sides], self.device)
        return f"{name} {ours.microseconds:.1f}/{theirs.microseconds:.1f}"
