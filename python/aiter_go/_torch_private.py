"""What operators and layers take from torch's private modules, so that a new torch is checked against one file."""

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

below_autograd = torch._C._AutoDispatchBelowAutograd
without_dispatch_modes = torch._C._DisableTorchDispatch
without_torch_function = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
in_functorch_transform = torch._C._are_functorch_transforms_active
increment_version = torch._C._increment_version

_TRACERS = (
    torch._C._len_torch_dispatch_stack,  # make_fx, export, fake tensors, checkpointing, flop counters
    in_functorch_transform,
    getattr(torch._C, "_is_tracing", bool),  # torch.jit.trace, which new versions of torch are dropping
    lambda: forward_ad._current_level >= 0,
)
# Each answers whether something is watching torch's operators, and would miss a call that skips the dispatcher.
OBSERVERS = (*_TRACERS, torch._C._is_torch_function_mode_enabled)


def is_tracing() -> bool:
    """Whether operators are being recorded or transformed."""
    return any(tracer() for tracer in _TRACERS)


def only_mode_is_default_device() -> bool:
    return torch._C._len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext
