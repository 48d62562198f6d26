// A CTA's sums in scratch, which stays in L2. They lie in the order of their registers.
#pragma once
#include "gemm/mma/accumulator.cuh"

struct PartialSums {
  static constexpr int VECTORS = Accumulator::SUMS / 4;
  float4* place;  // this thread's

  INLINE PartialSums(const Product& p, const Consumer& me, u32 cta)
      : place(p.partialSums + cta * VECTORS * CONSUMERS + me.index) {}

  INLINE void store(const Accumulator& sums) const {
    for_unrolled (int i = 0; i < VECTORS; i++) {
      const float* v = sums.sums + 4 * i;
      place[i * CONSUMERS] = {v[0], v[1], v[2], v[3]};
    }
  }

  INLINE void addTo(Accumulator& sums) const {
    for_unrolled (int i = 0; i < VECTORS; i++) {
      float4 more = place[i * CONSUMERS];
      float* v = sums.sums + 4 * i;
      v[0] += more.x, v[1] += more.y, v[2] += more.z, v[3] += more.w;
      if (i % 8 == 7) __syncwarp();  // more loads at once would spill
    }
  }
};
