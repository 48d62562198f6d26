// Reductions over a warp and a CTA, in a fixed order.
#pragma once
#include "ptx.cuh"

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
