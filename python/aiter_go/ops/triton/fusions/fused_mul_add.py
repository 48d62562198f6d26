"""An elementwise multiply-add, made of torch's operators."""

from torch import Tensor

from aiter_go import _composed, _ops
from aiter_go._compat import missing_names

__all__ = ["fused_mul_add"]
__getattr__ = missing_names(__name__)


def fused_mul_add(x: Tensor, a: Tensor | float, b: Tensor | float, out: Tensor | None = None) -> Tensor:
    """Writes the fp32 `a * x + b` into `out`, or else into `x`. `a` and `b` have one element, or as many as `x`."""
    x = _ops.as_tensor("x", x)
    result = _composed.one_or_each("a", a, x) * x.float() + _composed.one_or_each("b", b, x)
    return _composed.deliver(result, None, "x", x) if out is None else _composed.deliver(result, None, "out", out)
