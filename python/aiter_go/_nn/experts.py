"""A layer of experts in place of transformers' 3-D parameters: what all forms share, and the form that loops."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from aiter_go._nn import float_experts
from aiter_go._nn.linear import QuantizedLinear

UP, DOWN = 0, 1  # the two products


class LowRank(NamedTuple):
    """An adapter's change of one product: `b[e] @ a[e]` is added to the weights [N, K] of expert e."""

    product: int
    a: Tensor  # [E, rank, K]
    b: Tensor  # [E, N, rank]

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        """From `x` [M, 1 or T, K] to [M, T, N]. Two dense products and a mask need neither a loop nor a gather."""
        narrow = linear(x.to(self.a.dtype), self.a.flatten(0, 1)).unflatten(-1, self.a.shape[:2])
        chosen = ids[..., None] == torch.arange(len(self.a), device=ids.device)
        return linear((narrow * chosen[..., None]).flatten(-2), self.b.transpose(0, 1).flatten(1))


class Mixture(nn.Module):
    """Is called as transformers' experts are. Its first product gives gate and up rows in the order of its layers."""

    original: tuple[Any]  # transformers' module without its weights; the tuple keeps it out of the model's tree
    projections: tuple[str, ...]
    sizes: float_experts.Sizes

    @property
    def is_transposed(self) -> bool:
        """peft lays out its adapters by this."""
        return getattr(self.original[0], "is_transposed", False)

    def _product(self, product: int, x: Tensor, ids: Tensor) -> Tensor:
        """From `x` [M, 1 or T, K] to [M, T, N]."""
        raise NotImplementedError

    def _as_original(self, projected: Tensor) -> Tensor:
        if len(self.projections) == 3 and float_experts.is_interleaved(self.original[0]):
            return torch.stack(projected.chunk(2, -1), -1).flatten(-2)
        return projected

    def _in_steps(self, x: Tensor, ids: Tensor, weights: Tensor, changes: Sequence[LowRank]) -> Tensor:
        def changed(product: int, x: Tensor, y: Tensor) -> Tensor:
            return sum((change(x, ids).to(y.dtype) for change in changes if change.product == product), y)

        weighs_input = float_experts.is_llama4(self.original[0])
        rows = (x[:, None] * weights[..., None]).to(x.dtype) if weighs_input else x[:, None]
        projected = changed(UP, rows, self._as_original(self._product(UP, rows, ids)))
        inner = float_experts.activate(self.original[0], projected.flatten(0, 1)).unflatten(0, ids.shape)
        y = changed(DOWN, inner, self._product(DOWN, inner, ids)).float()
        return (y if weighs_input else y * weights[..., None]).sum(1).to(x.dtype)


class Experts(Mixture, nn.ModuleList):
    """Has layers for each expert, of any kind, and runs those that have tokens. That reads the routing on the host."""

    def __init__(self, original: nn.Module, sizes: float_experts.Sizes, experts: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        self.extend(nn.ModuleDict(layers) for layers in experts)
        self.original, self.sizes, self.projections = (original,), sizes, tuple(experts[0])

    def layers(self, product: int, expert: int) -> list[Any]:
        names = self.projections[:-1] if product == UP else self.projections[-1:]
        return [self._modules[str(expert)][name] for name in names]  # type: ignore[index]

    @torch._disable_dynamo  # unlike torch.compiler.disable, it does not slow `import aiter_go`
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, changes: Sequence[LowRank] = ()
    ) -> Tensor:
        return self._in_steps(hidden_states, top_k_index, top_k_weights, changes)

    def _product(self, product: int, x: Tensor, ids: Tensor) -> Tensor:
        order = ids.flatten().argsort(stable=True)
        experts, counts = (each.tolist() for each in ids.flatten()[order].unique_consecutive(return_counts=True))
        rows = x.flatten(0, 1)[order // ids.shape[1] if x.shape[1] == 1 else order]
        width = sum(layer.out_features for layer in self.layers(product, 0))
        results = [
            torch.cat([layer(own) for layer in self.layers(product, expert)], -1)
            if 0 <= expert < len(self)
            else own.new_zeros(len(own), width)
            for expert, own in zip(experts, rows.split(counts), strict=True)
        ]
        return torch.cat(results or [rows.new_zeros(0, width)])[order.argsort()].unflatten(0, ids.shape)

    @torch.no_grad()
    def as_floats(self, dtype: torch.dtype | None = None) -> nn.Module:
        """transformers' own module, with the decoded weights."""
        floats = float_experts.without_weights(self.original[0])
        for product, name in enumerate(float_experts.parameter_names(floats)):
            first = self.layers(product, 0)
            n, k = sum(layer.out_features for layer in first), first[0].in_features
            shapes = {"weight": (k, n) if float_experts.is_transposed(floats) else (n, k), "bias": (n,)}
            for kind, suffix in (("weight", ""), ("bias", "_bias")):
                if (like := getattr(first[0], kind)) is not None:
                    stack = torch.empty(len(self), *shapes[kind], dtype=dtype or like.dtype, device=like.device)
                    for expert, own in enumerate(stack):
                        for view, layer in zip(
                            float_experts.cut(floats, own, len(first)), self.layers(product, expert), strict=True
                        ):
                            is_packed = kind == "weight" and isinstance(layer, QuantizedLinear)
                            view.copy_(layer.dequantize(dtype) if is_packed else getattr(layer, kind))
                    floats.register_parameter(name + suffix, nn.Parameter(stack))
        return floats.train(self.training)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "projections" not in state:  # pickled by 0.1.0
            self.projections = tuple(self._modules["0"]._modules)  # type: ignore[union-attr]
            (down,) = self.layers(DOWN, 0)
            self.sizes = float_experts.Sizes(len(self), down.out_features, down.in_features)
