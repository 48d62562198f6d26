"""What an engine asks of all its kernels, and compiling them before the first request."""

import functools
import json
from typing import Any, NamedTuple

import torch

from aiter_go._plans import compile_layer


class Demands(NamedTuple):
    most_tokens: int  # of one step
    precision: str

    def compile(self, layer: dict[str, Any], device: torch.device) -> None:
        """`layer` is as from `_plans`. A model's blocks are alike, so few calls find anything new."""
        _compile(json.dumps(layer), self.most_tokens, device)


@functools.cache
def _compile(layer: str, most_tokens: int, device: torch.device) -> None:
    compile_layer(json.loads(layer), most_tokens, device)
