"""transformers renames tensors as it loads them."""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter


class Names:
    """Finds the module of `model` that a name in its checkpoint stands for."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._prefix = f"{model.base_model_prefix}."

    def _renamed(self, name: str) -> str:
        key = f"{name}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")

    def module(self, name: str) -> str | None:
        renamed = self._renamed(name)
        candidates = renamed, self._prefix + renamed, renamed.removeprefix(self._prefix), name
        return next((candidate for candidate in candidates if candidate in self._modules), None)

    def is_converted(self, name: str) -> bool:
        """Whether transformers splits, joins or permutes that layer's weight as it loads."""
        return any(each.rename_source_key(f"{self._renamed(name)}.weight")[1] for each in self._converters)
