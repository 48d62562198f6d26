"""transformers' record of the weights that a model shares."""

from collections.abc import Collection
from typing import Any


def forget(model: Any, targets: Collection[str]) -> None:
    """Keeps `tie_weights` and saving from treating these parameters as copies of others."""
    for prefix, module in model.named_modules():
        if hasattr(module, "get_expanded_tied_weights_keys"):  # which tie_weights asks again
            own, start = module.get_expanded_tied_weights_keys(), f"{prefix}." * bool(prefix)
            module._tied_weights_keys = {key: source for key, source in own.items() if start + key not in targets}
            kept = module.all_tied_weights_keys.items()
            module.all_tied_weights_keys = {key: source for key, source in kept if start + key not in targets}


def release(model: Any, head: str) -> None:
    """Records that the layer `head` no longer shares an embedding's weight, also in the config, which others read."""
    tying = [module for module in model.modules() if getattr(module, "all_tied_weights_keys", None)]
    forget(model, [f"{head}.weight"])
    for module in tying:
        if not module.all_tied_weights_keys:
            module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
