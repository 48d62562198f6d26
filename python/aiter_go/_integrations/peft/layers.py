"""peft's LoRA layers, for weights that cannot be added to."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from aiter_go._formats import Packed
from aiter_go._nn import float_experts
from aiter_go._nn.experts import DOWN, UP, LowRank, Mixture
from aiter_go._nn.linear import QuantizedLinear, is_conv1d
from aiter_go._nn.stacked import StackedExperts
from aiter_go._quantize.nearest import round_again


def _warn_of_rounding() -> None:
    warnings.warn(
        "merging rounds the adapted weights to 4 bits again, which loses changes of less than half a step: "
        "for the adapter's full effect, leave it unmerged, or merge it after model.dequantize()",
        stacklevel=1,  # one place, so that it is shown once
    )


def _replace(layer: QuantizedLinear, packed: Packed) -> None:
    layer._buffers.update(dict.fromkeys(layer._buffers))
    layer._store(packed)


def _hand_back(layer: Any, kind: type) -> None:
    """Makes it peft's own again, over a frozen float layer."""
    vars(layer).pop("_unmerged", None)
    layer.get_base_layer().requires_grad_(False)
    layer.__class__ = kind


class Linear(lora.Linear):
    """Merges into a decoded copy, and rounds that. Unmerging puts the old codes back, since rounding has no inverse."""

    _unmerged: tuple[Packed, Tensor | None]

    def _base_was_unpacked(self) -> None:
        self.fan_in_fan_out = is_conv1d(self.base_layer)
        _hand_back(self, lora.Linear)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        _warn_of_rounding()
        layer: Any = self.base_layer
        merged, before = list(self.merged_adapters), (layer._packed(), None if layer.bias is None else layer.bias.data)
        floats = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        floats.weight = nn.Parameter(layer.dequantize(torch.float32))
        if layer.bias is not None:
            floats.bias = nn.Parameter(layer.bias.detach().clone())
        self.base_layer, self.merged_adapters = floats, []
        try:
            super().merge(safe_merge, names)
            (packed,) = round_again([before[0]], [floats.weight.detach()])
        finally:
            self.base_layer, self.merged_adapters = layer, merged
        if not merged:
            self._unmerged = before
        _replace(layer, packed)
        if layer.bias is not None:
            layer.bias.data = floats.bias.data
        self.merged_adapters += names

    def unmerge(self) -> None:
        if not self.merged:
            return super().unmerge()
        layer: Any = self.base_layer
        packed, bias = vars(self).pop("_unmerged")
        _replace(layer, packed.to(layer.codes.device))
        if bias is not None:
            layer.bias.data = bias.to(layer.bias)
        self.merged_adapters.clear()


def stand_in(mixture: Any, name: str) -> nn.Parameter:
    """Has the shape, dtype and device of the float experts' parameter `name`, and one element."""
    if name in mixture._parameters:
        return mixture._parameters[name]
    count, hidden, inner = mixture.sizes
    n, k = (hidden, inner) if name == "down_proj" else (inner * (2 if name == "gate_up_proj" else 1), hidden)
    some: Any = next(each for each in mixture.modules() if isinstance(each, (StackedExperts, nn.Linear)))
    dtype = some._dtype if isinstance(some, (StackedExperts, QuantizedLinear)) else some.weight.dtype
    one = torch.zeros((), dtype=dtype, device=next(itertools.chain(mixture.buffers(), mixture.parameters())).device)
    shape = (count, k, n) if float_experts.is_transposed(mixture.original[0]) else (count, n, k)
    return nn.Parameter(one.expand(shape), requires_grad=False)


class ParamWrapper(lora.ParamWrapper):  # peft knows it by this name
    """Adapts one product of packed experts. It hands them its two factors, where peft's would add up their product."""

    _unmerged: list[list[Packed]]
    lora_A: Any
    lora_B: Any

    @property
    def _original(self) -> nn.Module:
        experts: Any = self.get_base_layer()
        return experts.original[0]

    def _base_was_unpacked(self) -> None:
        if not isinstance(self.get_base_layer(), Mixture):
            _hand_back(self, lora.ParamWrapper)

    def get_param(self) -> nn.Parameter:
        return stand_in(self.get_base_layer(), self.parameter_name)

    @property
    def _product(self) -> int:
        return DOWN if self.parameter_name == "down_proj" else UP

    def _changes(self, names: Sequence[str]) -> Iterator[LowRank]:
        """Unless peft has swapped its features, it takes the parameter for [E, K, N]."""
        is_transposed = float_experts.is_transposed(self._original)
        for name in names:
            if name in self.lora_A:
                a = self.lora_A[name].weight.unflatten(0, (self.num_experts, -1)) * self.scaling[name]
                b = self.lora_B[name].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
                is_mistaken = getattr(self, "_did_swap_in_out_features", False) == is_transposed
                yield LowRank(self._product, b.mT, a.mT) if is_mistaken else LowRank(self._product, a, b)

    def forward(self, x: Tensor, *args: Any, changes: Sequence[LowRank] = (), **kwargs: Any) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)
        if self.disable_adapters and self.merged:
            self.unmerge()
        if not (self.disable_adapters or self.merged):
            changes = [*changes, *self._changes(self.active_adapters)]
        return self.base_layer(x, *args, changes=changes, **kwargs)

    @contextlib.contextmanager
    def _layers(self) -> Iterator[list[list[Any]]]:
        """Each expert's layers of this product, for changing."""
        mixture: Any = self.get_base_layer()
        apart = mixture.apart(True) if isinstance(mixture, StackedExperts) else mixture
        yield [apart.layers(self._product, expert) for expert in range(len(apart))]
        if apart is not mixture:
            mixture._store(apart)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        _warn_of_rounding()
        changes, original = list(self._changes(names)), self._original

        def merged(expert: int, layers: list[Any], before: list[Packed]) -> list[Packed]:
            change: Any = sum(each.b[expert].float() @ each.a[expert].float() for each in changes)
            parts = float_experts.cut(
                original, change.T if float_experts.is_transposed(original) else change, len(layers)
            )
            return round_again(
                before, [each.dequantize(torch.float32) + part for each, part in zip(layers, parts, strict=True)]
            )

        with self._layers() as experts:
            before = [[layer._packed() for layer in layers] for layers in experts]
            _replace_all(experts, [merged(expert, layers, before[expert]) for expert, layers in enumerate(experts)])
        if not self.merged:
            self._unmerged = before
        self.merged_adapters += names

    def unmerge(self) -> None:
        if not self.merged:
            return super().unmerge()
        with self._layers() as experts:
            _replace_all(experts, vars(self).pop("_unmerged"))
        self.merged_adapters.clear()


def _replace_all(experts: list[list[Any]], weights: list[list[Packed]]) -> None:
    for layers, own in zip(experts, weights, strict=True):
        for layer, packed in zip(layers, own, strict=True):
            _replace(layer, packed.to(layer.codes.device))
