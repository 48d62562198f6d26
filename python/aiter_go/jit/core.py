"""What scripts read from aiter's compiled core. Nothing is compiled here."""

from types import SimpleNamespace

from aiter_go._compat import missing_names, refusal
from aiter_go.ops.enum import ActivationType, QuantType
from aiter_go.utility.mx_types import MX_DEFAULT_ROUND_MODE, MxDtype, MxScaleRoundMode

__all__ = ["get_module"]
__getattr__ = missing_names(__name__)


def get_module(md_name: str) -> SimpleNamespace:
    """Returns the enumerations of "module_aiter_core", and its default rounding."""
    if md_name != "module_aiter_core":
        raise refusal(f"the compiled module {md_name!r}")
    enums = {enum.__name__: enum for enum in (ActivationType, MxDtype, MxScaleRoundMode, QuantType)}
    return SimpleNamespace(kDefaultMxScaleRoundMode=MX_DEFAULT_ROUND_MODE, **enums)
