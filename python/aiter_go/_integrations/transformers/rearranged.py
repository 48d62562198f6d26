"""transformers joins, splits or permutes some weights as it saves them, which codes and scales do not survive."""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter

from aiter_go._integrations.transformers.names import Names


def exempt(model: Any, layers: Iterable[str]) -> set[str]:
    """Has those `layers` saved as the model holds them. Returns the ones that would not load so, and need floats."""
    steps = getattr(model, "_weight_conversions", None)
    if steps is None:  # as `revert_weight_conversion` has it
        steps = get_model_conversion_mapping(model, add_legacy=False)
        steps = [step for step in steps if not isinstance(step, PrefixChange)]
    names, layers, kept, floats = Names(model), list(layers), [], set()
    for step in steps:
        touched = []
        if isinstance(step, WeightConverter):
            reverse = step.reverse_transform()
            touched = [name for name in layers if reverse.rename_source_key(f"{name}.weight")[1]]
        if not touched or any(map(names.is_converted, touched)):
            kept.append(step)
            floats.update(touched)
    if len(kept) < len(steps):
        model._weight_conversions = kept
    return floats
