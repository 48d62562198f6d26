"""A mixture of experts whose weights are packed layers, in place of transformers' 3-D parameters."""

from typing import Any

import torch
from torch import Tensor, nn

# What checkpoints call an expert's layers: those that read its input, then the one that writes its output.
FUSED = ("gate_up_proj", "down_proj")
PROJECTIONS = (FUSED, ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def is_fused_experts(module: nn.Module) -> bool:
    """Whether it has the interface that transformers' mixtures share."""
    weights = [module._parameters.get(name) for name in FUSED]
    return hasattr(module, "_apply_gate") and all(weight is not None and weight.dim() == 3 for weight in weights)


def float_experts(original: Any, projections: tuple[str, ...]) -> list[nn.ModuleDict]:
    """The experts of `original` as nn.Linear layers on the meta device."""
    count, *down = original.down_proj.shape
    hidden, inner = down[::-1] if original.is_transposed else down
    sizes = [(hidden, 2 * inner)] if projections == FUSED else [(hidden, inner)] * 2
    options = {"bias": original.has_bias, "device": "meta", "dtype": original.down_proj.dtype}
    layers = list(zip(projections, [*sizes, (inner, hidden)], strict=True))
    return [nn.ModuleDict({name: nn.Linear(*size, **options) for name, size in layers}) for _ in range(count)]


class Experts(nn.ModuleList):
    """Runs each expert that has tokens, one call a layer."""

    def __init__(self, original: Any, projections: tuple[str, ...]) -> None:
        super().__init__(float_experts(original, projections))
        self.interleaved = projections != FUSED and not getattr(original, "is_concatenated", True)
        # Only its activation is still needed. The tuple keeps it out of the model's tree.
        original._parameters.clear()
        self.original = (original,)

    @torch._disable_dynamo  # unlike torch.compiler.disable, it does not slow `import aiter_go`
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == index)
            *first, down = self[index].children()
            x = hidden_states[tokens]
            parts = [layer(x) for layer in first]
            gate_up = torch.stack(parts, -1).flatten(-2) if self.interleaved else torch.cat(parts, -1)
            y = down(self.original[0]._apply_gate(gate_up))
            total.index_add_(0, tokens, y.float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)
