"""Keeps diffusers from saving packed layers: it would load the files with a warning, and leave those layers empty."""

import functools
from typing import Any

from aiter_go._nn.linear import QuantizedLinear


@functools.cache
def refuse_saving(mixin: Any) -> None:
    """`mixin` is diffusers' `ModelMixin`. The class is guarded, as one may quantize only some blocks of a model."""
    save = mixin.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(module, QuantizedLinear) for module in self.modules()):
            raise ValueError(
                f"this {type(self).__name__} has packed layers, which diffusers cannot load: save its state_dict(), "
                "and load that into a model that was quantized in the same way"
            )
        return save(self, *args, **kwargs)

    mixin.save_pretrained = save_pretrained
