"""Mirrors aiter.ops.triton. Despite the name, these run on aiter_go's own kernels."""

from aiter_go._compat import also_importable_as, missing_names
from aiter_go.ops.triton import activation, fusions, gemm, gluon, quant, utils
from aiter_go.ops.triton.quant import fused_mxfp4_quant

__all__ = ["activation", "fused_mxfp4_quant", "fusions", "gemm", "gluon", "quant", "utils"]
__getattr__ = missing_names(__name__)

# aiter also has each of these directly under this package, where they once were.
also_importable_as(f"{__name__}.fused_mxfp4_quant", fused_mxfp4_quant)
for _package in (fusions, gemm.basic, gemm.batched, gemm.fused):
    for _name in _package.__all__:
        globals()[_name] = getattr(_package, _name)
        also_importable_as(f"{__name__}.{_name}", globals()[_name])
    __all__ += _package.__all__
