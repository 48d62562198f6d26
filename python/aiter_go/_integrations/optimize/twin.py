"""A second tree of modules over a model's own tensors, with faster ones in place of some.

The model itself keeps its modules, so its `forward`, its state dict, training and adapters are as they were.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from aiter_go._integrations.optimize import Unsupported, fused, joined
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.stacked import StackedExperts

_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")
_MLP_INPUTS = (("gate_proj", "up_proj"), ("gate_up_proj",))
_PLAIN = (bool, int, float, str, type(None))
_STATELESS_PACKAGES = ("torch.", "transformers.", "aiter_go._nn.")


def changes_frequencies(module: nn.Module) -> bool:
    """Whether it is a rotary embedding that looks at the length of the text in each call."""
    kind = vars(module).get("rope_type")
    return isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind)


def submodules(model: nn.Module) -> list[Any]:
    """As `modules()`, several times faster, and a module with two parents comes twice."""
    found = [model]
    for module in found:
        found.extend(child for child in module._modules.values() if child is not None)
    return found


def signature(model: Any) -> list[Any]:
    """All that a twin and its graphs take for granted, to be compared before each use. Weights may change in place."""
    modules = submodules(model)
    facts: list[Any] = [modules[1:], _described(model.config)]
    scalars = []
    for module in modules:
        held = vars(module)
        if "forward" in held or ((held["_forward_hooks"] or held["_forward_pre_hooks"]) and _has_hooks(module)):
            raise Unsupported(f"a {type(module).__name__} of the model has hooks, which a CUDA graph would skip")
        facts.append(held["training"])
        if not changes_frequencies(module):
            for group in (held["_parameters"], held["_buffers"]):
                facts += [(each.data_ptr(), each.dtype, each.device) for each in group.values() if each is not None]
        if isinstance(module, StackedExperts):
            facts.append(module.precision)
        elif isinstance(module, QuantizedLinear):
            facts.append(held["_layout"].precision)
            scalars += [each for each in held["_buffers"].values() if each is not None and not each.dim()]
        elif not type(module).__module__.startswith(_STATELESS_PACKAGES):  # such as peft's choice of adapters
            facts.append(_settings(module))
    if len(devices := {fact[2] for fact in facts if type(fact) is tuple}) != 1:
        raise Unsupported(f"the model lies on several devices: {', '.join(sorted(map(str, devices)))}")
    return [*facts, torch.stack(scalars).tolist() if scalars else None]  # joined layers copy their global scales


def _described(config: Any) -> str:
    parts = config.sub_configs
    return repr({name: _described(each) if name in parts and each else each for name, each in vars(config).items()})


def _has_hooks(module: nn.Module) -> bool:
    """transformers' own, which stay after a call with `output_hidden_states`, do nothing in other calls."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _settings(module: nn.Module) -> str:
    def plain(value: Any) -> bool:
        if isinstance(value, (list, tuple, dict)):
            return all(map(plain, value.values() if isinstance(value, dict) else value))
        return isinstance(value, _PLAIN)

    return repr({name: value for name, value in vars(module).items() if plain(value)})


class Twins:
    """Makes twins of one model, which share their stand-ins. `kernels` is the device's module of those, or None."""

    def __init__(self, model: Any, kernels: Any) -> None:
        self.dtype, self.kernels = model.dtype, kernels
        self.top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        self.first_calls: dict[Any, Callable[[int], Any]] = {}  # one for each kind of packed layer; takes the rows
        self._stand_ins: dict[nn.Module, nn.Module] = {}
        self._classes: dict[type, type] = {}
        self._probed: dict[Any, Any] = {}
        modules = submodules(model)
        self._uses = Counter(id(each) for module in modules for each in (module, *module._parameters.values()))
        for module in dict.fromkeys(modules[1:]):
            self._study(module)

    def make(self, module: Any, configs: dict[int, Any] | None = None) -> Any:
        """With `configs`, a memo of `deepcopy`, the twin has configs of its own."""
        if module is None:
            return None
        source: Any = self._stand_ins.get(module, module)
        if not source._modules and "config" not in vars(source):
            return source
        twin = fused.shallow_copy(source)
        twin._modules.update({name: self.make(child, configs) for name, child in source._modules.items()})
        if configs is not None and "config" in vars(source):
            vars(twin)["config"] = copy.deepcopy(source.config, configs)
        twin.__class__ = self._classes.get(type(source), type(source))
        return twin

    def _study(self, module: Any) -> None:
        kind, children = type(module), module._modules
        if kind is QuantizedLinear and module not in self._stand_ins:
            self._note(self._join([module]))
        elif kind is StackedExperts and self.top_k:
            self.first_calls[module.sizes, module._scheme] = partial(_call_experts, module, self.top_k, self.dtype)
        if self.kernels and kind.__name__.endswith("RMSNorm"):
            if formula := self._probe(fused.norm_formula, module, self.dtype):
                self._stand_ins[module] = fused.Norm(module, formula, self.dtype, self.kernels)
        elif hasattr(self.kernels, "route") and kind.__name__.endswith("Router"):
            if formula := self._probe(fused.router_formula, module, self.dtype):
                self._stand_ins[module] = fused.Router(module, formula, self.kernels)
        elif self.kernels and kind.__name__.endswith("Attention") and kind not in self._classes:
            forward = fused.with_fused_rotation(inspect.getattr_static(kind, "forward"), self.kernels)
            members = {"forward": forward, "__module__": kind.__module__}
            self._classes[kind] = type(kind.__name__, (kind,), members) if forward else kind
        for names in (_ATTENTION_INPUTS, *_MLP_INPUTS):
            layers = [children.get(name) for name in names]
            if any(layer is None for layer in layers) or (product := self._join(layers)) is None:
                continue
            self._stand_ins.update(zip(layers, joined.parts(layers, product), strict=True))
            if names in _MLP_INPUTS and (function := self._probe(fused.gate_function, module, names)):
                self._stand_ins[module] = fused.GatedMLP(self._gated(product, function), children["down_proj"])
            else:
                self._note(product)

    def _join(self, layers: list[Any]) -> Any:
        shared = (self._uses[id(each)] > 1 for layer in layers for each in (layer, *layer.parameters()))
        if len(layers) > 1 and any(shared):  # a tensor can lie in one place only
            return None
        return joined.join(layers)

    def _gated(self, product: Any, function: str) -> Callable[[Tensor], Tensor]:
        if isinstance(product, joined.PackedProduct) and product.can_gate(self.dtype):
            return self._note(joined.GatedProduct(product, function))
        return partial(_then_gate, self._note(product), self.kernels.gate if self.kernels else fused.gate, function)

    def _note(self, product: Any) -> Any:
        if isinstance(product, joined.PackedProduct):
            self.first_calls[product.kind] = partial(_call_product, product, self.dtype)
        return product

    def _probe(self, probe: Callable[[Any, Any], Any], module: nn.Module, argument: Any) -> Any:
        """Asks once for all modules that are set up alike."""
        tensors = [(each.shape, each.dtype) for each in module.parameters(recurse=False)]
        key = probe, argument, type(module), repr([tensors, [*map(type, module.children())]]), _settings(module)
        if key not in self._probed:
            self._probed[key] = probe(module, argument)
        return self._probed[key]


def _then_gate(product: Callable[[Tensor], Tensor], gate: Callable[..., Tensor], function: str, x: Tensor) -> Tensor:
    return gate(product(x), function)


def _call_product(product: joined.PackedProduct, dtype: torch.dtype, rows: int) -> None:
    product(product.held["codes"].new_zeros(rows, product.layout.in_features, dtype=dtype))


def _call_experts(experts: StackedExperts, top_k: int, dtype: torch.dtype, rows: int) -> None:
    x = next(experts.buffers()).new_zeros(rows, experts.sizes.hidden, dtype=dtype)
    experts(x, torch.arange(top_k, device=x.device).repeat(rows, 1), x.new_ones(rows, top_k))
