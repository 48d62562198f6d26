"""How the benchmark makes, multiplies and decodes weights of each format, through the public functions alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import aiter_go
from aiter_go._bench import check
from aiter_go._bench.timing import Call

AWQ_GROUP = 128
Weights = Sequence[Tensor]  # in the order that the format's product takes them
Shape = tuple[int, int, int]  # of a stack: experts, N and K


def random_bytes(*shape: int, low: int = 0, high: int = 256, device: torch.device) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


class Format(ABC):
    name: str
    shuffles_dense = False  # whether a dense layer is shuffled, unless its name says "plain"

    @abstractmethod
    def quantize(self, weight: Tensor, rows: Tensor) -> tuple[Weights, Tensor]:
        """`weight` [N, K] in the plain layout, and those of its rows as they should decode, in float64."""

    @abstractmethod
    def random_stack(self, shape: Shape, parts: int, like: Tensor) -> Weights:
        """Plain weights of about 2^-6 in size, for `parts` joined layers. Any bytes are codes, so none is quantized."""

    @abstractmethod
    def decode(self, weights: Weights, rows: Tensor) -> Tensor:
        """Those rows of plain weights in float64, without `row_factors`."""

    @abstractmethod
    def bind(self, x: Tensor, weights: Weights, shuffled: bool, precision: str) -> Call:
        """The weight-only product."""

    def shuffle(self, weights: Weights) -> Weights:
        """Of one layer or a stack."""
        return [aiter_go.shuffle_weight(weights[0]), *weights[1:]]

    def as_experts(self, stack: Weights, shuffled: bool) -> aiter_go.ExpertWeights:
        codes, scales, *zeros = stack
        return aiter_go.ExpertWeights(codes, scales, next(iter(zeros), None), shuffled=shuffled)

    def one_expert(self, stack: Weights, shape: Shape, expert: int) -> Weights:
        """Views that `bind` takes."""
        return [tensor[expert] for tensor in stack]

    def row_factors(self, stack: Weights, shape: Shape, expert: int) -> Tensor | float:
        return 1.0


class MXFP4(Format):
    name = "mxfp4"
    shuffles_dense = True

    def quantize(self, weight: Tensor, rows: Tensor) -> tuple[Weights, Tensor]:
        return [tensor.view(torch.uint8) for tensor in aiter_go.quantize(weight)], check.round_to_mxfp4(weight[rows])

    def random_stack(self, shape: Shape, parts: int, like: Tensor) -> Weights:
        (count, n, k), draw = shape, partial(random_bytes, device=like.device)
        return [draw(count, n, k // 2), draw(count, n, k // 32, low=118, high=122)]  # 2^-9 to 2^-6

    def decode(self, weights: Weights, rows: Tensor) -> Tensor:
        return check.decode_fp4(weights[0], weights[1], rows)

    def bind(self, x: Tensor, weights: Weights, shuffled: bool, precision: str) -> Call:
        return partial(aiter_go.weight_only_gemm, x, *weights, shuffled=shuffled, precision=precision)

    def shuffle(self, weights: Weights) -> Weights:
        return [aiter_go.shuffle_weight(weights[0]), aiter_go.e8m0_shuffle(weights[1].flatten(0, -2))]

    def one_expert(self, stack: Weights, shape: Shape, expert: int) -> Weights:
        return [stack[0][expert], stack[1].flatten(0, -2)[expert * shape[1] : (expert + 1) * shape[1]]]


class NVFP4(Format):
    name = "nvfp4"

    def quantize(self, weight: Tensor, rows: Tensor) -> tuple[Weights, Tensor]:
        q, scale, overall = aiter_go.quantize_nvfp4(weight)
        return [q.view(torch.uint8), scale, overall], self.decode([q, scale], rows) * overall

    def random_stack(self, shape: Shape, parts: int, like: Tensor) -> Weights:
        (count, n, k), draw = shape, partial(random_bytes, device=like.device)
        scales = draw(count, n, k // 16, low=0x30, high=0x41).view(torch.float8_e4m3fn)  # 1/2 to 2
        overall = torch.empty(count, parts, device=like.device).uniform_(2**-8, 2**-7)
        return [draw(count, n, k // 2), scales, overall.squeeze(1)]

    def decode(self, weights: Weights, rows: Tensor) -> Tensor:
        return check.decode_fp4(weights[0], weights[1], rows)

    def bind(self, x: Tensor, weights: Weights, shuffled: bool, precision: str) -> Call:
        q, scale, overall = weights
        gemm = aiter_go.weight_only_gemm
        return partial(gemm, x, q, scale, global_scale=overall, shuffled=shuffled, precision=precision)

    def as_experts(self, stack: Weights, shuffled: bool) -> aiter_go.ExpertWeights:
        return aiter_go.ExpertWeights(stack[0], stack[1], global_scale=stack[2], shuffled=shuffled)

    def one_expert(self, stack: Weights, shape: Shape, expert: int) -> Weights:
        return [stack[0][expert], stack[1][expert], stack[2].view(shape[0], -1)[expert, 0]]

    def row_factors(self, stack: Weights, shape: Shape, expert: int) -> Tensor | float:
        overall = stack[2][expert].view(-1)
        return overall.repeat_interleave(shape[1] // len(overall))


class AWQ(Format):
    name = "awq"

    def quantize(self, weight: Tensor, rows: Tensor) -> tuple[Weights, Tensor]:
        weights = aiter_go.quantize_awq(weight, AWQ_GROUP)
        return weights, self.decode(weights, rows)

    def random_stack(self, shape: Shape, parts: int, like: Tensor) -> Weights:
        count, n, k = shape
        groups = k // math.gcd(k, AWQ_GROUP)
        codes, zeros = (random_bytes(count, rows, n // 2, device=like.device).view(torch.int32) for rows in (k, groups))
        return [codes, like.new_empty(count, groups, n).uniform_(2**-9, 2**-8), zeros]

    def decode(self, weights: Weights, rows: Tensor) -> Tensor:
        return check.decode_awq(weights[0], weights[1], weights[2], rows)

    def bind(self, x: Tensor, weights: Weights, shuffled: bool, precision: str) -> Call:
        return partial(aiter_go.awq_gemm, x, *weights, precision=precision)


FORMATS: dict[str, Format] = {format.name: format for format in (MXFP4(), NVFP4(), AWQ())}
