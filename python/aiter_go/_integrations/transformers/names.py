"""transformers renames tensors as it loads them."""

from collections.abc import Iterator
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter


class Names:
    """Finds the module of `model` that a name in its checkpoint stands for."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._tensors = set(model.state_dict())
        self._prefix = f"{model.base_model_prefix}."

    def _renamed(self, key: str) -> str:
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key

    def module(self, name: str) -> str | None:
        renamed = self._renamed(f"{name}.weight").removesuffix(".weight")
        return self._find(self._modules, renamed, name)

    def leaf(self, name: str) -> str:
        """The last part of a layer's name, for one that the model does not have yet."""
        return self._renamed(f"{name}.weight").split(".")[-2]

    def parameter(self, key: str) -> str | None:
        return self._find(self._tensors, self._renamed(key), key)

    def is_turned(self, key: str, fits: bool) -> bool | None:
        """Whether transformers swaps the last two axes of that stack as it loads. None if it does something else.

        `fits` says that the tensor has its parameter's shape.
        """
        renamed = self._renamed(key)
        match [step for each in self._converters if each.rename_source_key(renamed)[1] for step in each.operations]:
            case []:
                return False
            case [Transpose(dim0=1, dim1=2) as step]:
                return not (step.check_dims and fits)
        return None

    def is_used(self, key: str) -> bool:
        """Whether transformers loads that tensor into the model as it was built."""
        return bool(self._find(self._tensors, next(self._converted(key), self._renamed(key)), key))

    def holder(self, name: str) -> str | None:
        """The module that gets that layer's weight as it is. GPTQModel gives experts such modules, in every model."""
        is_converted = any(self._find(self._tensors, new, new) for new in self._converted(f"{name}.weight"))
        return None if is_converted else self.module(name)

    def _converted(self, key: str) -> Iterator[str]:
        renamed = self._renamed(key)
        return (new for new, pattern in (each.rename_source_key(renamed) for each in self._converters) if pattern)

    def _find(self, names: set[str], renamed: str, original: str) -> str | None:
        candidates = renamed, self._prefix + renamed, renamed.removeprefix(self._prefix), original
        return next((candidate for candidate in candidates if candidate in names), None)

    def is_converted(self, name: str) -> bool:
        """Whether transformers splits, joins or permutes that layer's weight as it loads."""
        return not self.is_plain(f"{name}.weight")

    def is_plain(self, key: str) -> bool:
        """Whether transformers loads that tensor as it is."""
        return not any(each.rename_source_key(self._renamed(key))[1] for each in self._converters)
