// Small functions for PTX on registers and global memory. NVRTC has no standard headers.
#pragma once
#include "common/enums.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define for_unrolled _Pragma("unroll") for
#define for_rolled _Pragma("unroll 1") for

constexpr u32 ALL_LANES = 0xFFFFFFFF;

template <class T> constexpr __device__ T ceilDiv(T n, int d) { return (n + d - 1) / d; }

INLINE i64 threadInGrid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE i64 threadsInGrid() { return i64(gridDim.x) * blockDim.x; }

// Pins a value to this place in the program. Left alone, the assembler works offsets out again in every turn of a
// loop, and puts off until after a wait what could have been done during it. The whole warp calls it.
INLINE u32 kept(u32 v) { return __shfl_xor_sync(ALL_LANES, v, 0); }

// 1, but the assembler does not know.
INLINE u32 opaqueOne() { return blockDim.y; }

// Tells the compiler that a warp's lanes agree on v, so that it can live in a uniform register.
INLINE u32 uniform(u32 v) { return __shfl_sync(ALL_LANES, v, 0); }

// Leaves v as it is if the load is not wanted. With a branch, each load would get its own address arithmetic.
INLINE void loadIf(bool wanted, uint4& v, const uint4* source) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(source), "r"(u32(wanted)));
}

INLINE void storeIf(bool wanted, void* place, u8 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u8 [%0], %1; }" ::"l"(place), "r"(u32(v)),
               "r"(u32(wanted)));
}

INLINE void storeIf(bool wanted, void* place, u32 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(place), "r"(v),
               "r"(u32(wanted)));
}

INLINE void storeIf(bool wanted, void* place, uint2 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(place), "r"(v.x),
               "r"(v.y), "r"(u32(wanted)));
}

INLINE void storeIf(bool wanted, void* place, uint4 v) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(place),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(u32(wanted)));
}

// Flags that order the global accesses before and after them, for the whole device.
INLINE void raiseFlag(u32* flag) { asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory"); }

INLINE void awaitFlag(const u32* flag) {
  asm volatile(
      "{ .reg .pred up; .reg .u32 v; AGAIN: ld.acquire.gpu.global.u32 v, [%0]; setp.ne.u32 up, v, 0; @!up bra AGAIN; "
      "}" ::"l"(flag)
      : "memory");
}

INLINE void countOne(u32* count) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory"); }

INLINE u32 acquireCount(const u32* count) {
  u32 v;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(count) : "memory");
  return v;
}

// ---- Bits

// a where mask is set, b elsewhere. The compiler would split this into two instructions.
INLINE u32 select(u32 a, u32 b, u32 mask) {
  u32 r;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(r) : "r"(a), "r"(b), "r"(mask));
  return r;
}

// __byte_perm without the instruction that masks its selector.
INLINE u32 permute(u32 a, u32 b, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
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

INLINE float maxOrNaN(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

INLINE float minOrNaN(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// ---- Pairs of 16-bit floats. Subnormals are kept.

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

INLINE u32 abs2(u32 a) {
  asm("abs.bf16x2 %0, %0;" : "+r"(a));
  return a;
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

// Four E4M3 bytes, the first lowest (sm_89).
INLINE u32 roundToE4M3(float a, float b, float c, float d) {
  u32 r;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(r)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return r;
}

// The two E4M3 bytes of the low half as a pair of fp16 (sm_89).
INLINE u32 widenE4M3(u32 bytes) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(u16(bytes)));
  return bytes;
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
