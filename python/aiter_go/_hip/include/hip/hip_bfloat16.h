// HIP's older bf16 type. Scripts reach into its bits, which CUDA's type hides.
#pragma once

#include "hip_bf16.h"

struct hip_bfloat16 {
  unsigned short data;

  hip_bfloat16() = default;
  __host__ __device__ explicit hip_bfloat16(float value) : data(__nv_bfloat16_raw(__float2bfloat16(value)).x) {}
  __host__ __device__ hip_bfloat16& operator=(float value) { return *this = hip_bfloat16(value); }
  __host__ __device__ operator float() const { return __bfloat162float(__nv_bfloat16_raw{data}); }
};

#define HIP_ARITHMETIC(op)                                                              \
  __host__ __device__ inline hip_bfloat16 operator op(hip_bfloat16 a, hip_bfloat16 b) { \
    return hip_bfloat16(float(a) op float(b));                                          \
  }                                                                                     \
  __host__ __device__ inline hip_bfloat16& operator op## = (hip_bfloat16 & a, hip_bfloat16 b) { return a = a op b; }
HIP_ARITHMETIC(+)
HIP_ARITHMETIC(-)
HIP_ARITHMETIC(*)
HIP_ARITHMETIC(/)
#undef HIP_ARITHMETIC
