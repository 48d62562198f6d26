"""Shows packed experts to peft as it would see the float ones, so that the same adapters fit both.

An adapter that only makes sense for each expert's own layers gets those. Other models are left to peft.
"""

import contextlib
import copy
import functools
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import transformers
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_target_module_exists
from peft.utils import ModulesToSaveWrapper
from peft.utils import transformers_weight_conversion as conversion
from torch import nn
from transformers.core_model_loading import WeightRenaming

from aiter_go._integrations.peft import layers
from aiter_go._integrations.transformers.experts import stored_projections
from aiter_go._integrations.transformers.names import Names
from aiter_go._messages import some
from aiter_go._nn import float_experts, mixtures
from aiter_go._nn.experts import Experts, Mixture
from aiter_go._nn.linear import QuantizedLinear
from aiter_go._nn.stacked import StackedExperts

_BY_LAYER = "_adapts_expert_layers"  # set on an adapter's config, and not saved with it
_NEEDS_LAYERS = ("lora_dropout", "use_dora", "lora_bias")  # options that peft refuses for parameters
_latest_mapping: ContextVar[tuple[Any, list[Any]]] = ContextVar("latest_mapping")  # with its config


def extend() -> None:
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (BaseTuner, "inject_adapter", _inject),
        (BaseTuner, "_unload_and_optionally_merge", _unload),
        (conversion, "convert_peft_config_for_transformers", _convert_config),
        (conversion, "build_peft_weight_mapping", _weight_mapping),
        (conversion, "convert_peft_adapter_state_dict_for_transformers", _convert_state_dict),
    ]
    for owner, name, own in [
        (owner, name, _around(getattr(owner, name), wrapper)) for owner, name, wrapper in wrappers
    ]:
        setattr(owner, name, own)


def _around(theirs: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(theirs)(lambda *args, **kwargs: wrapper(theirs, *args, **kwargs))


def _inject(theirs: Callable[..., None], tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    config = tuner.peft_config[adapter_name]
    found = {name: module for name, module in model.named_modules() if isinstance(module, Mixture)}
    projections = _projections(model, found)
    shares = _shares_named(config, found, projections)
    by_layer = any(shares) and (not shares <= {0, 1} or not _fits_parameters(model, config, found))
    if by_layer and (wrapped := [name for name in found if name.endswith(".base_layer")]):
        raise ValueError(
            f"adapter {adapter_name!r} is for each expert's own layers, but {wrapped[0].partition('.base_layer')[0]} "
            "has one on its stacked weights: unload that first"
        )
    if found:
        setattr(config, _BY_LAYER, by_layer)
    if by_layer:
        _keep_layers_apart(config)
        for name in mixtures.names_of(model, StackedExperts):
            mixtures.unstack(model, name, projections[name])
    with _as_parameters({} if by_layer else found):
        theirs(tuner, model, adapter_name, *args, **kwargs)
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.base_layer, QuantizedLinear):
            module.__class__ = layers.Linear
        elif type(module) is lora.ParamWrapper and isinstance(module.get_base_layer(), Mixture):
            module.__class__ = layers.ParamWrapper
    _warn_of_packed_copies(model, adapter_name)


def _warn_of_packed_copies(model: nn.Module, adapter_name: str) -> None:
    wrappers = {name: each for name, each in model.named_modules() if isinstance(each, ModulesToSaveWrapper)}
    copies = {
        name: each.modules_to_save[adapter_name]
        for name, each in wrappers.items()
        if adapter_name in each.modules_to_save
    }
    if packed := [name for name, each in copies.items() if mixtures.has_packed_weights(each)]:
        warnings.warn(
            f"modules_to_save has {some(packed)}, whose packed weights will not train: skip it when quantizing",
            stacklevel=1,
        )


def _projections(model: nn.Module, found: dict[str, Mixture]) -> dict[str, tuple[str, ...]]:
    """What the layers of each would be called, were it saved, loaded and taken apart."""
    names = Names(model) if found and isinstance(model, transformers.PreTrainedModel) else None
    return {
        name: (names and isinstance(each, StackedExperts) and stored_projections(model, names, name))
        or each.projections
        for name, each in found.items()
    }


def _shares_named(config: Any, found: dict[str, Mixture], projections: dict[str, tuple[str, ...]]) -> set[float]:
    """For each, the share of its experts that have a layer among the `target_modules`."""
    targets = getattr(config, "target_modules", None)
    if not found or not targets:
        return set()
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return {1}
    return {
        statistics.fmean(
            any(check_target_module_exists(config, f"{name}.{expert}.{leaf}") for leaf in projections[name])
            for expert in range(each.sizes.experts)
        )
        for name, each in found.items()
    }


def _fits_parameters(model: nn.Module, config: Any, found: dict[str, Mixture]) -> bool:
    """Whether peft would put the adapter on the float experts' parameters."""
    if any(getattr(config, option, None) for option in _NEEDS_LAYERS) or any(map(_adapters, found.values())):
        return False
    converted = copy.deepcopy(config)
    setattr(converted, _BY_LAYER, False)
    with _as_parameters(found):
        try:
            conversion.convert_peft_config_for_transformers(converted, model, None)
        except ValueError:  # such as gate rows without their up rows
            return False
    keys = [
        f".{name.replace('.base_layer', '')}.{parameter}"
        for name, each in found.items()
        for parameter in float_experts.parameter_names(each.original[0])
    ]
    targets = tuple(f".{target}" for target in getattr(converted, "target_parameters", None) or ())
    return any(key.endswith(targets) for key in keys)


def _adapters(module: nn.Module) -> set[str]:
    """The names of those within it."""
    return {
        name
        for each in module.modules()
        if isinstance(each, BaseTunerLayer)
        for name in each._all_available_adapter_names()
    }


@contextlib.contextmanager
def _as_parameters(found: dict[str, Mixture]) -> Iterator[None]:
    """For a while, each has the float experts' parameters and no layers. Nothing may compute with them."""
    states = [(each, each._parameters, each._modules) for each in found.values()]
    try:
        for each, parameters, _ in states:
            names = float_experts.parameter_names(each.original[0])
            each._parameters = {name: layers.stand_in(each, name) for name in names} | parameters
            each._modules = each._modules if _adapters(each) else {}
        yield
    finally:
        for each, parameters, modules in states:
            each._parameters, each._modules = parameters, modules


def _unload(theirs: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    model = theirs(*args, **kwargs)
    if mixtures.has_packed_weights(model):
        mixtures.stack_all(model)
    else:  # it was dequantized under the adapter
        mixtures.restore_floats(model)
    return model


def _convert_config(theirs: Callable[..., None], peft_config: Any, *args: Any, **kwargs: Any) -> None:
    """Before 0.22, peft turns the names of experts' layers into those of parameters even where the layers exist."""
    if not getattr(peft_config, _BY_LAYER, False):
        theirs(peft_config, *args, **kwargs)


def _weight_mapping(
    theirs: Callable[..., Any], weight_conversions: Any, adapter_name: str, peft_config: Any = None
) -> Any:
    _latest_mapping.set((peft_config, mapping := theirs(weight_conversions, adapter_name, peft_config=peft_config)))
    _keep_layers_apart(peft_config)
    return mapping


def _keep_layers_apart(config: Any) -> None:
    """peft would stack the weights of an adapter over each expert's layers, and then find no place for them.

    It asks for the mapping after it has put the adapter in, and transformers' `load_adapter` before.
    """
    owner, mapping = _latest_mapping.get((None, []))
    if owner is config and getattr(config, _BY_LAYER, False):
        mapping[:] = [each for each in mapping if isinstance(each, WeightRenaming)]


def _convert_state_dict(
    theirs: Callable[..., Any], model: Any, peft_config: Any, adapter_state_dict: Any, adapter_name: str = "default"
) -> Any:
    """Stacks experts again that the adapter turns out to hold nothing for: it meant other layers of their names."""
    state_dict = theirs(model, peft_config, adapter_state_dict, adapter_name)
    if getattr(peft_config, _BY_LAYER, False) and isinstance(peft_config, lora.LoraConfig):
        held = {key.partition(".lora_")[0].rsplit(".", 2)[0].removeprefix("base_model.model.") for key in state_dict}
        for name in mixtures.names_of(model, Experts):
            apart = model.get_submodule(name)
            if name.removeprefix("base_model.model.") not in held and _adapters(apart) == {adapter_name}:
                for expert, leaf in itertools.product(apart, apart.projections):
                    expert[leaf] = getattr(expert[leaf], "base_layer", expert[leaf])
                mixtures.stack(model, name)
    return state_dict
