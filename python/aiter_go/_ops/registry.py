"""Makes a row of Go's table a torch operator, with a way past the dispatcher for plain eager calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext

from aiter_go import _native
from aiter_go._native import eager
from aiter_go._ops.arguments import Signature
from aiter_go._ops.autograd import Autograd, Gradient, carries_gradient

_library = torch.library.Library("aiter_go", "FRAGMENT")


class _Operator:
    def __init__(self, name: str, schema: str, allocate: Callable[..., Any], gradients: Mapping[str, Gradient] | None):
        self.name, self.allocate, self.signature = name, allocate, Signature(schema)
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.aiter_go, name).default
        self.differentiate = Autograd(self.op, self.signature, gradients)
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        _library.impl(name, self.autograd, "Autograd")
        torch.library.register_fake(self.op, self.fake, lib=_library)

    def explain(self, args: tuple[Any, ...]) -> None:
        """Results are allocated before Go checks anything. If either fails, a bad argument is the better message."""
        try:
            self.signature.check(self.name, args)
        except (TypeError, ValueError) as error:
            raise error from None

    def run(self, *args: Any) -> Any:
        try:
            results = self.allocate(*args)
            _native.call(self.name, args, results)
        except Exception:
            self.explain(args)
            raise
        return results

    def try_eager(self, args: tuple[Any, ...]) -> Any:
        try:
            return eager(self.name, self.allocate, args)
        except Exception:
            self.explain(args)
            raise

    def fake(self, *args: Any) -> Any:
        self.signature.check(self.name, args)
        return self.allocate(*args)

    def autograd(self, *args: Any) -> Any:
        results = self.try_eager(args)  # compiled programs come this way
        return self.differentiate(args) if results is NotImplemented else results

    def dispatch(self, args: tuple[Any, ...]) -> Any:
        # Scripts for aiter like to set a default device, which is a mode, but one that cannot concern us.
        if torch._C._len_torch_function_stack() == 1 and type(torch._C._get_function_stack_at(0)) is DeviceContext:
            with torch._C.DisableTorchFunction():
                if (results := self.try_eager(args)) is not NotImplemented:
                    return results
        with torch._C.DisableTorchFunctionSubclass():
            args = self.signature.adopt(args)
        # torch.func can differentiate only through an autograd.Function that it meets above the dispatcher.
        if torch._C._are_functorch_transforms_active() and any(map(carries_gradient, args)):
            return self.differentiate(args)
        return self.op(*args)


def operator(
    schema: str, gradients: Mapping[str, Gradient] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns a function that allocates an operator's results into the operator, which takes positional arguments.

    The function's name, less a leading underscore, is that of a row in pyext/library/operators.go. It also serves
    as the fake kernel, so it must work on symbolic sizes; it need not check anything.

    `gradients` has a formula for each differentiable argument; asking for another's gradient fails in the backward
    pass. None means a quantizer, whose results are cut from the graph with a warning.
    """

    def register(allocate: Callable[..., Any]) -> Callable[..., Any]:
        name = allocate.__name__.removeprefix("_")
        registered = _Operator(name, schema, allocate, gradients)
        op = registered.op

        def call(*args: Any) -> Any:
            if is_dynamo_compiling():
                return op(*args)
            try:  # try_eager, written out to save a frame
                results = eager(name, allocate, args)
            except Exception:
                registered.explain(args)
                raise
            return registered.dispatch(args) if results is NotImplemented else results

        return call

    return register
