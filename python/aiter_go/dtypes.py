"""aiter's names for torch dtypes."""

import torch

from aiter_go._compat import missing_names

__all__ = ["bf16", "fp4x2", "fp8", "fp8_e8m0", "fp16", "fp32", "i8", "i16", "i32", "i64", "u8", "u32", "u64"]
__getattr__ = missing_names(__name__)

fp4x2 = torch.float4_e2m1fn_x2
fp8_e8m0 = torch.float8_e8m0fnu
fp8 = torch.float8_e4m3fn
bf16 = torch.bfloat16
fp16 = torch.float16
fp32 = torch.float32
u8 = torch.uint8
u32 = torch.uint32
u64 = torch.uint64
i8 = torch.int8
i16 = torch.int16
i32 = torch.int32
i64 = torch.int64
