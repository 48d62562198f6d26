"""A layer of packed experts that runs fused."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._experts import ExpertWeights, fused_experts, grouped_gemm
from aiter_go._formats import Packed, Scheme
from aiter_go._formats.base import cast_if_exact
from aiter_go._formats.stack import STACKED_ROLES, StackLayout, is_stackable
from aiter_go._nn import activations, float_experts
from aiter_go._nn.experts import DOWN, UP, Experts, LowRank, Mixture
from aiter_go._nn.linear import QuantizedLinear, scales_as_integers

_BIASES = ("up_bias", "down_bias")
_ORDERS = ("up_input_order", "down_input_order")  # [E, K], of experts in act-order
_BUFFERS = [{role: f"{product}_{role}" for role in STACKED_ROLES} for product in ("up", "down")]


def can_stack(apart: Experts) -> bool:
    """Whether all its layers are packed alike, and do nothing that the grouped kernels do not."""
    layers = list(_layers(apart))
    if not all(type(layer) is QuantizedLinear and not _has_hooks(layer) for layer in layers):
        return False
    if not all(_share_order(apart.layers(UP, expert)) for expert in range(len(apart))):
        return False
    kinds = {(layer._scheme, _roles(layer), layer.bias is None, layer.codes.device) for layer in layers}
    (scheme, roles, *_), *others = kinds
    if len({layer.precision for layer in layers}) > 1:
        return False
    fits = is_stackable(scheme, apart.sizes.hidden, apart.sizes.inner)
    return not others and fits and roles <= set(STACKED_ROLES) and _scale_dtype(layers) is not None


def _layers(apart: Experts) -> Iterator[Any]:
    return (layer for expert in apart for layer in expert.children())


def _roles(layer: Any) -> frozenset[str]:
    return frozenset(layer._tensors()) - {"input_order"}


def _order(layer: Any) -> Tensor:
    own = layer.input_order
    return torch.arange(layer.in_features, dtype=torch.int32, device=layer.codes.device) if own is None else own


def _share_order(layers: Sequence[Any]) -> bool:
    """Gate and up see the same inputs, so GPTQ sorts them alike."""
    return all(each.input_order is None for each in layers) or _order(layers[0]).equal(_order(layers[-1]))


def _without_order(layer: Any) -> Packed:
    return Packed(layer._scheme, {role: x for role, x in layer._packed().tensors.items() if role != "input_order"})


def _has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


def _scale_dtype(layers: Sequence[Any]) -> torch.dtype | None:
    """One that holds all their block scales."""
    dtypes = dict.fromkeys(layer.scales.dtype for layer in layers)
    exact = (dtype for dtype in dtypes if all(cast_if_exact(each.scales, dtype).dtype == dtype for each in layers))
    return next(exact if len(dtypes) > 1 else iter(dtypes), None)


class StackedExperts(Mixture):
    """Holds all experts in a few tensors, and never reads the routing on the host."""

    _buffers: dict[str, Any]
    _parameters: dict[str, Any]

    def __init__(self, apart: Experts) -> None:
        """Copies experts of which `can_stack` holds."""
        super().__init__()
        self.original, self.sizes, self.projections = apart.original, apart.sizes, apart.projections
        first = apart.layers(UP, 0)
        self._scheme: Scheme = first[0]._scheme
        self._dtype: torch.dtype = first[0]._dtype
        self.precision: str = first[0].precision
        count, hidden, inner = self.sizes
        self._layouts = StackLayout.pair(self._scheme, count, hidden, first[0].out_features, len(first), inner)
        self._store(apart)
        for product, name in enumerate(_BIASES):
            self.register_parameter(name, self._biases(apart, product))

        alternates = self.projections == float_experts.FUSED and float_experts.is_interleaved(self.original[0])
        self._activation = activations.recognize(
            lambda projected: float_experts.activate(self.original[0], self._as_original(projected)),
            len(first) * first[0].out_features,
            "alternate" if alternates else "halves",
            self.original[0],
        )
        self._weighs_input = float_experts.is_llama4(self.original[0])
        self.train(apart.training)

    def _store(self, apart: Experts) -> None:
        """Keeps the buffers that fit, since a CUDA graph may know their addresses."""
        scale_dtype = _scale_dtype(list(_layers(apart)))
        for product, layout in enumerate(self._layouts):
            firsts = [apart.layers(product, expert)[0] for expert in range(layout.count)]
            held = layout.empty(_without_order(firsts[0]), scale_dtype)
            for role, name in _BUFFERS[product].items():
                old = self._buffers.get(name)
                if (
                    role in held
                    and old is not None
                    and (old.dtype, old.device) == (held[role].dtype, held[role].device)
                ):
                    held[role] = old
                self.register_buffer(name, held.get(role))
            for expert in range(layout.count):
                layout.store(held, expert, [_without_order(layer) for layer in apart.layers(product, expert)])
            is_sorted = any(layer.input_order is not None for layer in firsts)
            self.register_buffer(_ORDERS[product], torch.stack([*map(_order, firsts)]) if is_sorted else None)

    @staticmethod
    def _biases(apart: Experts, product: int) -> nn.Parameter | None:
        if (first := apart.layers(product, 0)[0].bias) is None:
            return None
        rows = [torch.cat([layer.bias for layer in apart.layers(product, expert)]) for expert in range(len(apart))]
        return nn.Parameter(torch.stack(rows).detach(), first.requires_grad)

    def _held(self, product: int) -> dict[str, Any]:
        return {role: self._buffers[name] for role, name in _BUFFERS[product].items()}

    def _weights(self, product: int, x: Tensor) -> ExpertWeights:
        return self._layouts[product].weights(self._held(product), self._parameters[_BIASES[product]], x.dtype)

    @property
    def weight_count(self) -> int:
        return sum(each.count * each.parts * each.n * each.k for each in self._layouts)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, changes: Sequence[LowRank] = ()
    ) -> Tensor:
        x = hidden_states
        if x.dtype is torch.float32:
            if not x.is_meta and torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
            elif self._buffers["up_zeros"] is not None:  # integer weights have only 16-bit products
                x = x.to(self._buffers["up_scales"].dtype)
        is_sorted = self._buffers[_ORDERS[UP]] is not None or self._buffers[_ORDERS[DOWN]] is not None
        if changes or is_sorted or self._activation is None or self._scheme.activations:
            y = self._in_steps(x, top_k_index, top_k_weights, changes)
        else:
            y = fused_experts(
                x,
                self._weights(UP, x),
                self._weights(DOWN, x),
                top_k_index,
                top_k_weights,
                activation=self._activation,
                weigh_input=self._weighs_input,
                precision=self.precision,
            )
        return y if x is hidden_states else y.to(hidden_states.dtype)

    def _product(self, product: int, x: Tensor, ids: Tensor) -> Tensor:
        if (orders := self._buffers[_ORDERS[product]]) is not None:
            x = x.expand(*ids.shape, -1).gather(-1, orders[ids.clamp(0, len(orders) - 1)].long())
        if self._scheme.activations:
            scales = self._held(product)["input_scale"]
            own = None if scales is None else scales.amax(1)[ids.clamp(0, len(scales) - 1), None]
            x = self._scheme.spec.round_rows(x, own)
        return grouped_gemm(x[:, 0] if x.shape[1] == 1 else x, self._weights(product, x), ids, precision=self.precision)

    def __len__(self) -> int:
        return self.sizes.experts

    def __getitem__(self, expert: int) -> nn.ModuleDict:
        """A copy of one expert's layers."""
        return nn.ModuleDict(self._expert(range(len(self))[expert], self.projections, True))

    def apart(self, copy: bool, projections: tuple[str, ...] | None = None) -> Experts:
        """With layers for each expert, perhaps under other names. Without `copy` they are views, only to be read."""
        experts = [self._expert(index, projections or self.projections, copy) for index in range(len(self))]
        return Experts(self.original[0], self.sizes, experts).train(self.training)

    def _expert(self, expert: int, projections: tuple[str, ...], copy: bool) -> dict[str, nn.Module]:
        layers: list[nn.Module] = []
        for product, layout in enumerate(self._layouts):
            biases = self._parameters[_BIASES[product]]
            for part, views in enumerate(layout.views(self._held(product), expert)):
                layer = QuantizedLinear._empty(self._scheme, layout.n, layout.k, None, self._dtype)
                if biases is not None:
                    bias = biases.detach()[expert].chunk(layout.parts)[part].clone()
                    layer.bias = nn.Parameter(bias, biases.requires_grad)
                if (orders := self._buffers[_ORDERS[product]]) is not None:
                    views["input_order"] = orders[expert]
                if copy:
                    layer._store(layout.part.restore(views))
                else:
                    layer._layout = layout.part
                    layer._buffers.update(views)
                layer.precision = self.precision
                layers.append(layer)
        return dict(zip(projections, layers, strict=True))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StackedExperts":
        self._dtype = fn(self._buffers["up_codes"].new_empty(0, dtype=self._dtype)).dtype
        with scales_as_integers(self._buffers):
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        if any(key.startswith(f"{prefix}0.") for key in state_dict):
            self._load_layers(state_dict, prefix, *args)
        elif f"{prefix}down_proj" in state_dict:
            self._load_floats(state_dict, prefix, *args)
        else:
            self._take_on(state_dict, prefix)
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _take_on(self, state_dict: Any, prefix: str) -> None:
        """What depends on the data: which optional scales there are, and the dtype of the block scales."""
        spec = self._scheme.spec
        for layout, names, order in zip(self._layouts, _BUFFERS, _ORDERS, strict=True):
            if (scales := state_dict.get(prefix + names["scales"])) is None:
                continue
            own = self._buffers[names["scales"]]
            if prefix + order not in state_dict:
                self._buffers[order] = None
            elif self._buffers[order] is None:
                self._buffers[order] = own.new_zeros(layout.count, layout.k, dtype=torch.int32)
            if scales.dtype in spec.held_shapes(layout.part)["scales"][1]:
                self._buffers[names["scales"]] = own.to(scales.dtype)
            for role in names.keys() & spec.optional:
                if prefix + names[role] not in state_dict or (role == "input_scale" and not self._scheme.activations):
                    self._buffers[names[role]] = None
                elif self._buffers[names[role]] is None:
                    self._buffers[names[role]] = own.new_ones(layout.count, layout.parts, dtype=torch.float32)

    def _load_layers(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """From the state dict of `Experts`, which is what 0.1.0 saved."""
        metadata, _, missing, unexpected, errors = args
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        leaves = {key.split(".")[1] for key in own if key.startswith("0.")}
        named = (
            each for each in float_experts.PROJECTIONS if set(each) == leaves and len(each) == len(self.projections)
        )
        apart = self.apart(True, next(named, None))
        try:
            report = apart.load_state_dict(own, strict=False, assign=metadata.get("assign_to_params_buffers", False))
        except RuntimeError as error:
            errors.append(f"In {prefix.rstrip('.')}: {error}")
            return
        missing.extend(prefix + key for key in report.missing_keys)
        unexpected.extend(prefix + key for key in report.unexpected_keys)
        if not can_stack(apart):
            self._become(apart)
            return
        self._store(apart)
        for product, name in enumerate(_BIASES):
            if (biases := self._biases(apart, product)) is not None:
                self._parameters[name].data.copy_(biases)

    def _load_floats(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """0.1.0's `quantize_model` left experts in floats. To round them now would give another model."""
        warnings.warn("the state dict has float experts, which replace the model's packed ones", stacklevel=1)
        self._become(self.apart(False).as_floats())
        self._load_from_state_dict(state_dict, prefix, *args)

    def _become(self, other: nn.Module) -> None:
        """In place, since a module that is being loaded does not know its parent."""
        state = dict(vars(other))
        vars(self).clear()
        vars(self).update(state)
        self.__class__ = type(other)  # type: ignore[assignment]

    def extra_repr(self) -> str:
        activation = self._activation.function if self._activation else "the model's own"
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes._asdict().items())
        return f"{sizes}, activation={activation}, {self._scheme}" + f", precision={self.precision}" * (
            self.precision != "exact"
        )
