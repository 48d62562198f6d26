// Reductions over a warp and a CTA, in a fixed order.
#pragma once
#include "common/ptx.cuh"

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};

struct Largest {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Combine> INLINE float overWarp(float v, Combine combine) {
  for_unrolled (int distance = 16; distance; distance /= 2) v = combine(v, __shfl_xor_sync(ALL_LANES, v, distance));
  return v;
}

// Every thread gets the result. 0 must be neutral.
template <class Combine> INLINE float overCTA(float v, Combine combine) {
  __shared__ float ofWarp[32];
  v = overWarp(v, combine);
  if (threadIdx.x % 32 == 0) ofWarp[threadIdx.x / 32] = v;
  __syncthreads();
  v = overWarp(threadIdx.x % 32 < blockDim.x / 32 ? ofWarp[threadIdx.x % 32] : 0.0f, combine);
  __syncthreads();
  return v;
}

// Returns `total` plus the v of the CTA's earlier threads, and adds those of all its threads to `total`.
INLINE u32 sumBefore(u32 v, u32& total) {
  __shared__ u32 ofWarp[32];
  u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, upToHere = v;
  for_unrolled (int distance = 1; distance < 32; distance *= 2)
    if (u32 more = __shfl_up_sync(ALL_LANES, upToHere, distance); lane >= distance) upToHere += more;
  if (lane == 31) ofWarp[warp] = upToHere;
  __syncthreads();
  u32 ofOther = lane < blockDim.x / 32 ? ofWarp[lane] : 0;
  u32 result = total + __reduce_add_sync(ALL_LANES, lane < warp ? ofOther : 0) + upToHere - v;
  total += __reduce_add_sync(ALL_LANES, ofOther);
  __syncthreads();
  return result;
}
