"""Scores a causal language model on windows of tokens, alone or against another."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_ROWS = 128  # whose probabilities are held at once


class Mean:
    """Over tokens. Those of one window are alike, so the standard error takes the windows as its samples."""

    def __init__(self) -> None:
        self.windows, self.tokens, self.total = 0, 0, 0.0
        self.total_squares = self.products = self.token_squares = 0.0

    def add(self, total: float, tokens: int) -> None:
        self.windows, self.tokens, self.total = self.windows + 1, self.tokens + tokens, self.total + total
        self.total_squares += total * total
        self.products += total * tokens
        self.token_squares += tokens * tokens

    @property
    def value(self) -> float:
        return self.total / self.tokens

    @property
    def error(self) -> float | None:
        if self.windows < 2:
            return None
        deviations = self.total_squares - 2 * self.value * self.products + self.value**2 * self.token_squares
        return math.sqrt(max(deviations, 0) * self.windows / (self.windows - 1)) / self.tokens


@torch.no_grad()
def evaluate(model: Any, other: Any, windows: Iterable[list[int]]) -> dict[str, Any]:
    """Each token of a window but the first is predicted. KL is the divergence from `other`, in nats."""
    means: dict[str, Mean] = defaultdict(Mean)
    for window in windows:
        if len(window) > 1:
            for name, total in _totals(model, other, torch.tensor(window, device=model.device)).items():
                means[name].add(total, len(window) - 1)
    if not means:
        raise ValueError("the text has fewer than two tokens, expected some to predict")
    report: dict[str, Any] = {"tokens": means["perplexity"].tokens, "windows": means["perplexity"].windows}
    for name, mean in means.items():
        value, error = mean.value, mean.error
        if name.endswith("perplexity"):
            value = math.exp(min(value, 700))
            error = error and error * value
        report[name] = {"value": value, "standard_error": error}
    return report


def _totals(model: Any, other: Any, ids: Tensor) -> dict[str, float]:
    logits = _logits(model, ids)
    others = None if other is None else _logits(other, ids).to(logits.device)
    if others is not None and others.shape != logits.shape:
        raise ValueError(f"the models have {logits.shape[1]} and {others.shape[1]} tokens, expected one vocabulary")
    totals: dict[str, float] = defaultdict(float)
    for start in range(0, len(logits), _ROWS):
        rows = slice(start, start + _ROWS)
        truth, ours = ids[1:][rows, None].to(logits.device), logits[rows].float().log_softmax(1)
        totals["perplexity"] -= ours.gather(1, truth).sum().item()
        if others is not None:
            theirs = others[rows].float().log_softmax(1)
            totals["against_perplexity"] -= theirs.gather(1, truth).sum().item()
            totals["kl"] += (theirs.exp() * (theirs - ours)).where(theirs > -math.inf, 0).sum().item()
            totals["top_token_agreement"] += (ours.argmax(1) == theirs.argmax(1)).sum().item()
    if not all(map(math.isfinite, totals.values())):
        raise ValueError("a model's logits are not finite, expected numbers: if it overflows, try a wider dtype")
    return totals


def _logits(model: Any, ids: Tensor) -> Tensor:
    if (most := int(ids.max())) >= (size := model.config.get_text_config().vocab_size):
        raise ValueError(f"the tokenizer gives token {most}, expected one of the model's {size}")
    return model(ids[None, :-1].to(model.device), use_cache=False).logits[0]
