"""The matrix algebra around the operator `round_blocks`. Weights are transposed here, [K, N], and in fp32."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aiter_go import _ops
from aiter_go._formats import Scheme

_PANEL = 512  # inputs whose targets are brought up to date by one product
_FAINT = 2.0**-20  # times a block's error in the mean output is far less than half a step


class Rounded(NamedTuple):
    levels: Tensor  # [K, N], with K padded to whole blocks
    scales: Tensor  # [K / block, N], as are the next two
    zeros: Tensor
    losses: Tensor


@dataclass(frozen=True)
class Factors:
    """A Hessian as R.T @ R with R lower triangular, for inputs in the `order` in which they are rounded.

    The loss of the errors e is |R @ e|^2, whose term i depends only on the errors up to i. Each weight is rounded so
    as to keep its own term small. That is GPTQ's rule, from one factorization and with no inverse.
    """

    order: Tensor
    importance: Tensor  # [K]: the squares of R's diagonal
    feedback: Tensor  # [K, block]: R's diagonal blocks, over its diagonal
    shifts: Tensor  # [K, K]: how the errors of earlier blocks move the best values of a block's weights

    @classmethod
    def of(cls, hessian: Tensor, block: int) -> "Factors | None":
        """None if it does not factor. Blocks, and the inputs within each, go by falling importance."""
        k = len(hessian)
        if k % block:
            hessian = pad(hessian, (0, -k % block) * 2)
            hessian.diagonal()[k:] = hessian.diagonal()[:k].min()
            k = len(hessian)
        diagonal = hessian.diagonal().view(-1, block)
        blocks = diagonal.sum(1).argsort(descending=True, stable=True)
        order = (diagonal[blocks].argsort(descending=True, stable=True) + block * blocks[:, None]).flatten()
        backwards = order.flip(0)
        lower, failure = torch.linalg.cholesky_ex(hessian[backwards].index_select(1, backwards))
        if failure or not lower.diagonal().isfinite().all():
            return None
        r = lower.T.flip(0, 1).contiguous()
        del lower
        corners = r.view(-1, block, k // block, block).diagonal(0, 0, 2).permute(2, 0, 1)
        identity = torch.eye(block, dtype=r.dtype, device=r.device)
        shifts = torch.linalg.solve_triangular(corners, identity, upper=False) @ r.view(-1, block, k)
        return cls(order, r.diagonal().square(), corners.reshape(k, block) / r.diagonal()[:, None], shifts.view(k, k))


@dataclass(frozen=True)
class Rounder:
    scheme: Scheme
    scale_dtype: torch.dtype
    global_scales: Tensor | None  # [N]

    def search(self, weights: Tensor, importance: Tensor) -> Rounded:
        """Rounds to nearest, under the scale that gives each block the least weighted error."""
        return self._round(self._padded(weights), pad(importance, (0, -len(weights) % self.scheme.block)), None)

    def search_with_means(self, weights: Tensor, importance: Tensor, means: Tensor) -> Rounded:
        """As `search`, for inputs with these `means`, whose squares are a part of `importance`.

        What the means make of a block's errors e adds up before it is squared, so the loss is

            (importance - means^2) @ e^2 + (means @ e)^2

        For the last term each block gets one more weight, a zero, which every grid holds. It alone has feedback, and
        so little that it stays at level 0: it misses its target by `_FAINT * means @ e`.
        """
        block = self.scheme.block

        def in_blocks(x: Tensor) -> Tensor:
            return self._padded(x.reshape(len(x), -1)).unflatten(0, (-1, block))

        def lengthened(x: Tensor, last: float) -> Tensor:
            return pad(in_blocks(x), (0, 0, 0, 1), value=last).flatten(0, 1)

        variances = lengthened((importance - means.square()).clamp(min=0), _FAINT**-2).flatten()
        feedback = pad(_FAINT * in_blocks(means).mT, (0, 1, block, 0)).flatten(0, 1).contiguous()
        rounded = self._round(lengthened(weights, 0), variances, feedback)
        return rounded._replace(levels=rounded.levels.unflatten(0, (-1, block + 1))[:, :block].flatten(0, 1))

    def gptq(self, weights: Tensor, factors: Factors) -> Rounded:
        block, shifts = self.scheme.block, factors.shifts
        panel = max(_PANEL // block, 1) * block
        errors = self._padded(weights)[factors.order]  # a block's weights become their errors once it is rounded
        levels, others = torch.empty_like(errors), []
        for start in range(0, len(errors), panel):
            targets = errors[start : start + panel].addmm(shifts[start : start + panel, :start], errors[:start])
            for first in range(start, start + len(targets), block):
                here = slice(first, first + block)
                target = targets[first - start :][:block].addmm_(shifts[here, start:first], errors[start:first])
                levels[here], scales, zeros, losses = self._round(
                    target, factors.importance[here], factors.feedback[here]
                )
                errors[here].addcmul_(levels[here], self._steps(scales), value=-1)
                others.append((scales, zeros, losses))
        del errors
        places = factors.order.argsort()
        by_block = (torch.cat(part)[places[::block] // block] for part in zip(*others, strict=True))
        return Rounded(levels[places], *by_block)

    def _steps(self, scales: Tensor) -> Tensor:
        return scales if self.global_scales is None else scales * self.global_scales

    def _padded(self, weights: Tensor) -> Tensor:
        extra = -len(weights) % self.scheme.block
        return pad(weights, (0, 0, 0, extra)) if extra else weights

    def _round(self, weights: Tensor, importance: Tensor, feedback: Tensor | None) -> Rounded:
        block = self.scheme.block if feedback is None else feedback.shape[1]
        options = self.scheme.format, block, self.scale_dtype
        return Rounded(*_ops.round_blocks(weights, importance, feedback, self.global_scales, *options))
