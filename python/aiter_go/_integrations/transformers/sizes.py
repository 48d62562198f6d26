"""Holds a config's sizes against the files, before transformers allocates them."""

from typing import Any

from torch import Tensor

from aiter_go._checkpoints.files import CONFIG, Folder
from aiter_go._nn import float_experts

# How many numbers a model may have beyond those stored. Masks and tables of positions are made, not loaded.
MAX_EXTRA_WEIGHTS, MAX_MADE = 1 << 26, 1 << 30


def check_experts(model: Any, folder: Folder) -> None:
    """Comes before each expert gets layers of its own, which take time and memory even on the meta device."""
    mixtures = [module for module in model.modules() if float_experts.is_float_experts(module)]
    wanted = sum(weight.numel() for module in mixtures for weight in module.parameters())
    if wanted <= MAX_EXTRA_WEIGHTS:
        return
    if wanted > MAX_EXTRA_WEIGHTS + 2 * (stored := sum(entry.mapped.nbytes for entry in folder.entries().values())):
        count, hidden, inner = float_experts.sizes(mixtures[0])
        raise ValueError(
            f"{folder.path / CONFIG} asks for {wanted:,} weights in layers of {count} experts of sizes {hidden} and "
            f"{inner}, and the files hold {stored:,} bytes"
        )


def check(model: Any, stored: dict[str, Tensor], folder: Folder) -> None:
    """`model` is on the meta device, and `stored` is what it will be loaded from. Smaller faults are named later."""
    tied = model.all_tied_weights_keys or {}
    weights = {name: tensor for name, tensor in model.named_parameters() if name not in tied}
    loaded = model.state_dict().keys()
    made = {name: tensor for name, tensor in model.named_buffers() if name not in loaded}
    total, shapes = sum(tensor.numel() for tensor in stored.values()), {tensor.shape for tensor in stored.values()}
    for tensors, extra in ((weights, MAX_EXTRA_WEIGHTS), (made, MAX_MADE)):
        if (wanted := sum(tensor.numel() for tensor in tensors.values())) > total + extra:
            # Renamed tensors are hard to pair up, but one whose shape no file holds is surely at fault.
            name = max(
                tensors, key=lambda name: (tensors[name].shape not in shapes, name not in stored, tensors[name].numel())
            )
            found = f"has shape {list(stored[name].shape)}" if name in stored else "is missing or misshapen"
            raise ValueError(
                f"{folder.path / CONFIG} asks for {wanted:,} floats, and the files hold {total:,}: "
                f"tensor {name} {found}, expected {list(tensors[name].shape)}"
            )
