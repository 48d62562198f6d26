"""The step that AutoAWQ puts after an activation whose scales cannot be folded into a layer."""

import torch
from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """`act(x) / scales`. The next layer's weights were multiplied by those before they were quantized."""

    scales: Tensor

    def __init__(self, act: nn.Module, features: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", torch.empty(features, dtype=dtype, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)
