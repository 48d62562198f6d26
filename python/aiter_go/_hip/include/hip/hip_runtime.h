// HIP's runtime and kernel language. Every device source gets this header first.
#pragma once

#include <math.h>
#include <stdint.h>

#include <type_traits>

#include "hip_runtime_api.h"

#define HIP_KERNEL_NAME(...) __VA_ARGS__
#define HIP_DYNAMIC_SHARED(type, name) extern __shared__ type name[];
#define hipLaunchKernelGGL(kernel, grid, block, sharedBytes, stream, ...) \
  kernel<<<grid, block, sharedBytes, stream>>>(__VA_ARGS__)

#define hipThreadIdx_x threadIdx.x
#define hipThreadIdx_y threadIdx.y
#define hipThreadIdx_z threadIdx.z
#define hipBlockIdx_x blockIdx.x
#define hipBlockIdx_y blockIdx.y
#define hipBlockIdx_z blockIdx.z
#define hipBlockDim_x blockDim.x
#define hipBlockDim_y blockDim.y
#define hipBlockDim_z blockDim.z
#define hipGridDim_x gridDim.x
#define hipGridDim_y gridDim.y
#define hipGridDim_z gridDim.z

#ifdef __CUDA_ARCH__
#define __HIP_DEVICE_COMPILE__ 1
#endif

#ifdef __CUDACC__
// These come first, as they declare shuffles of the names that are macros below.
#include "hip_bf16.h"
#include "hip_bfloat16.h"
#include "hip_fp16.h"

#define __builtin_nontemporal_load(pointer) (*(pointer))
#define __builtin_nontemporal_store(value, pointer) (void)(*(pointer) = (value))
#define unsafeAtomicAdd atomicAdd

// A wavefront has 64 lanes and a warp 32. CUDA would take a lane of the upper half modulo 32, and go on.
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned, const char*) noexcept;

__device__ __forceinline__ void __hip_require_warp(unsigned lane, int width) {
  if (lane >= 32 || width > 32)
    __assert_fail("this shuffle needs AMD's 64 lanes, and a warp has 32", __FILE__, __LINE__, "__shfl");
}

// HIP's _sync forms differ from CUDA's in their masks of 64 bits.
#define HIP_SHUFFLES(name)                                                                          \
  template <class Mask, class T, std::enable_if_t<sizeof(Mask) == 8, int> = 0>                      \
  __device__ __forceinline__ T __##name##_sync(Mask mask, T value, int lane, int width = 32) {      \
    __hip_require_warp(lane, width);                                                                \
    return __##name##_sync(unsigned(mask), value, lane, width);                                     \
  }                                                                                                 \
  template <class T> __device__ __forceinline__ T __hip_##name(T value, int lane, int width = 32) { \
    return __##name##_sync(~0ull, value, lane, width);                                              \
  }
HIP_SHUFFLES(shfl)
HIP_SHUFFLES(shfl_up)
HIP_SHUFFLES(shfl_down)
HIP_SHUFFLES(shfl_xor)
#undef HIP_SHUFFLES

#define __shfl(...) __hip_shfl(__VA_ARGS__)
#define __shfl_up(...) __hip_shfl_up(__VA_ARGS__)
#define __shfl_down(...) __hip_shfl_down(__VA_ARGS__)
#define __shfl_xor(...) __hip_shfl_xor(__VA_ARGS__)
#endif
