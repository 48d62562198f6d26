"""Makes a row of Go's table a torch operator, with a way past the dispatcher for plain eager calls."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from aiter_go import _native, _torch_private
from aiter_go._native import eager
from aiter_go._ops.arguments import Signature
from aiter_go._ops.autograd import Autograd, Gradients, carries_gradient

_library = torch.library.Library("aiter_go", "FRAGMENT")


Size = Annotated[int, "may be symbolic"]
_Function = Callable[..., Any]

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    Size: "SymInt",
    int: "int",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}


class _Operator:
    def __init__(
        self,
        name: str,
        signature: Signature,
        returns: str,
        allocate: _Function,
        gradients: Gradients | None,
        linear: bool = True,
    ) -> None:
        self.allocate, self.signature = allocate, signature
        parameters = ", ".join(map("{} {}".format, signature.kinds, signature.names))
        _library.define(f"{name}({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.aiter_go, name).default
        self.differentiate = Autograd(self.op, self.signature, gradients, linear)
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        _library.impl(name, self.autograd, "Autograd")
        torch.library.register_fake(self.op, self.fake, lib=_library)

    def explain(self, args: tuple[Any, ...]) -> None:
        """Results are allocated before Go checks anything. If either fails, a bad argument is the better message."""
        try:
            self.signature.check(args)
        except (TypeError, ValueError) as error:
            raise error from None

    def run(self, *args: Any) -> Any:
        try:
            results = self.allocate(*args)
            _native.call(self.signature.for_go, args, results)
        except Exception:
            self.explain(args)
            raise
        return results

    def try_eager(self, args: tuple[Any, ...]) -> Any:
        try:
            return eager(self.signature.for_go, self.allocate, args)
        except Exception:
            self.explain(args)
            raise

    def fake(self, *args: Any) -> Any:
        self.signature.check(args)
        return self.allocate(*args)

    def autograd(self, *args: Any) -> Any:
        results = self.try_eager(args)  # compiled programs come this way
        return self.differentiate(args) if results is NotImplemented else results

    def dispatch(self, args: tuple[Any, ...]) -> Any:
        # Scripts for aiter like to set a default device, which is a mode, but one that cannot concern us.
        if _torch_private.only_mode_is_default_device():
            with _torch_private.without_torch_function():
                if (results := self.try_eager(args)) is not NotImplemented:
                    return results
        with _torch_private.without_subclass_functions():
            args = self.signature.adopt(args)
        # torch.func can differentiate only through an autograd.Function that it meets above the dispatcher.
        if _torch_private.in_functorch_transform() and any(map(carries_gradient, args)):
            return self.differentiate(args)
        return self.op(*args)

    def function(self) -> _Function:
        op, for_go, allocate = self.op, self.signature.for_go, self.allocate

        def call(*args: Any) -> Any:
            if is_dynamo_compiling():
                return op(*args)
            try:  # try_eager, written out to save a frame
                results = eager(for_go, allocate, args)
            except Exception:
                self.explain(args)
                raise
            return self.dispatch(args) if results is NotImplemented else results

        return call


def _describe(allocate: _Function) -> tuple[str, dict[str, str], str]:
    """The operator's name, and the types of its parameters and results as a schema spells them."""
    signature = inspect.signature(allocate)
    parameters = {name: _SCHEMA_TYPES[parameter.annotation] for name, parameter in signature.parameters.items()}
    results = ", ".join(_SCHEMA_TYPES[result] for result in get_args(signature.return_annotation))
    return allocate.__name__.removeprefix("_allocate_"), parameters, f"({results})" if results else "Tensor"


def operator(
    gradients: Gradients | None = None, *, linear: bool = True, results: str = "out", python_only: str = "dtype"
) -> Callable[[_Function], _Function]:
    """Turns a function that allocates an operator's results into the operator, which takes positional arguments.

    The function's name, less "_allocate_", is that of a row in pyext/operators.go, and its annotations give the
    schema. Its parameters but the `python_only` one, and its `results`, go to the Go fields of the same names. It also
    serves as the fake kernel, so it must work on symbolic sizes; it need not check anything.

    `gradients` has a formula for each differentiable argument; asking for another's gradient fails in the backward
    pass. None means a quantizer, whose results are cut from the graph with a warning. Unless the operator is
    `linear`, the formulas also get the values of the differentiable arguments.
    """

    def register(allocate: _Function) -> _Function:
        name, parameters, returns = _describe(allocate)
        for_go = " ".join([name, *("_" if word == python_only else word for word in parameters), results])
        return _Operator(name, Signature(parameters, for_go), returns, allocate, gradients, linear).function()

    return register


def operator_into(allocate: _Function) -> _Function:
    """The same operator with a last argument `out`, in place of its result and its `dtype`."""
    name, parameters, _ = _describe(allocate)
    parameters.pop("dtype", None)
    parameters["out"] = "Tensor(a!)"
    signature = Signature(parameters, " ".join([name, *parameters]))
    return _Operator(f"{name}_out", signature, "()", lambda *_: None, None).function()
