"""Mirrors aiter.ops.triton. Despite the name, these run on aiter_go's own kernels."""

from aiter_go._compat import also_importable_as, missing_names
from aiter_go.ops.triton import activation, gemm, quant, utils
from aiter_go.ops.triton.gemm.basic import gemm_a16wfp4, gemm_afp4wfp4, gemm_afp4wfp4_pre_quant_atomic
from aiter_go.ops.triton.quant import fused_mxfp4_quant

__all__ = [
    "activation",
    "fused_mxfp4_quant",
    "gemm",
    "gemm_a16wfp4",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_pre_quant_atomic",
    "quant",
    "utils",
]
__getattr__ = missing_names(__name__)

for _module in (fused_mxfp4_quant, gemm_a16wfp4, gemm_afp4wfp4, gemm_afp4wfp4_pre_quant_atomic):
    also_importable_as(f"{__name__}.{_module.__name__.rpartition('.')[2]}", _module)
