"""Mirrors aiter.ops.triton.gluon, whose product is the ordinary one here."""

from aiter_go._compat import also_importable_as, missing_names
from aiter_go.ops.triton.gemm.basic import gemm_afp4wfp4

__all__ = ["gemm_afp4wfp4"]
__getattr__ = missing_names(__name__)

also_importable_as(f"{__name__}.gemm_afp4wfp4", gemm_afp4wfp4)
