// One small function for each PTX instruction that the kernels use. NVRTC has no standard headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr u32 ALL_LANES = 0xFFFFFFFF;

template <class T> constexpr __device__ T ceilDiv(T n, int d) { return (n + d - 1) / d; }
constexpr __device__ int larger(int a, int b) { return a > b ? a : b; }

INLINE i64 threadInGrid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE i64 threadsInGrid() { return i64(gridDim.x) * blockDim.x; }

// ---- Bits

// a where mask is set, b elsewhere. The compiler would split this into two instructions.
INLINE u32 select(u32 a, u32 b, u32 mask) {
  u32 r;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(r) : "r"(a), "r"(b), "r"(mask));
  return r;
}

INLINE u32 lowHalves(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
INLINE u32 highHalves(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }
constexpr __device__ u32 twice(u32 half) { return half * 0x10001; }

// One half of a pair in both halves. Written as moves, which fold into the operand of a paired multiply.
INLINE u32 spread(u32 pair, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// ---- Pairs of 16-bit floats. Subnormals are kept.

enum DType { U8, BF16, F16, F32, I32 };

template <int TYPE> INLINE u32 fma2(u32 a, u32 b, u32 c) {
  u32 r;
  if constexpr (TYPE == BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}

template <int TYPE> INLINE u32 mul2(u32 a, u32 b) {
  u32 r;
  if constexpr (TYPE == F16) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  else if constexpr (__CUDA_ARCH__ >= 900) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  else r = fma2<BF16>(a, b, twice(0x8000));
  return r;
}

template <int TYPE> INLINE u32 sub2(u32 a, u32 b) {
  u32 r;
  if constexpr (TYPE == F16) asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  else if constexpr (__CUDA_ARCH__ >= 900) asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  else r = fma2<BF16>(b, twice(0xBF80), a);
  return r;
}

// Of bf16 pairs; a NaN wins.
INLINE u32 max2(u32 a, u32 b) {
  u32 r;
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

// Of bf16 pairs; a NaN loses.
INLINE u32 min2(u32 a, u32 b) {
  u32 r;
  asm("min.bf16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

template <int TYPE> INLINE u32 roundPair(float low, float high) {
  u32 r;
  if constexpr (TYPE == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

template <int TYPE> INLINE float widen(u32 pair, int half = 0) {
  if constexpr (TYPE == BF16) return __uint_as_float(half ? pair & 0xFFFF0000 : pair << 16);
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(u16(half ? pair >> 16 : pair)));
  return r;
}

// ---- Dependent launch
//
// From sm_90 on, every kernel may start while the one before it still runs. So every kernel calls
// awaitEarlierKernels before it touches global memory, other than to prefetch.

INLINE void admitNextKernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

INLINE void awaitEarlierKernels() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

INLINE void beginKernel() {
  admitNextKernel();
  awaitEarlierKernels();
}

INLINE void prefetchToL2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }
