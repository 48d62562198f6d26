// The instruction mma, which every card has.
#pragma once
#include "gemm/tiling.cuh"

#define MMA(TYPES)                                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                                                            \
      ".f32 "                                                                                                   \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                         \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
      : "r"(upper.pair[p]), "r"(lower.pair[p]), "r"(upper.pair[p + 1]), "r"(lower.pair[p + 1]), "r"(b.pair[p]), \
        "r"(b.pair[p + 1]))

// Where a lane reads a span of activations. Below 8 tokens, the spare columns repeat the real ones.
INLINE u32 mmaOrigin(const Consumer& me, u32 x) { return x + chunkOffset(me.lane % 8 % TOKENS, me.lane / 8); }

// An octet of each block for a group of 8 tokens. Lane 4g + t gets that of token g and block t.
INLINE Octet activationsAt(u32 origin, int octet, int group) {
  Octet b;
  loadMatrices<false>(b.pair, (origin ^ octet % 2 * 64) + octet / 2 * X_HALF_BYTES + group * 1024);
  return b;
}

// Each two rows have four sums, PITCH from the next two's.
template <int PITCH> INLINE void mma(float* sums, Octet (&rows)[LANE_ROWS], const Octet& b) {
  for_unrolled (int p = 0; p < 4; p += 2)
    for_unrolled (int row = 0; row < LANE_ROWS; row += 2) {
      const Octet &upper = rows[row], &lower = rows[row + 1];
      float* d = sums + row / 2 * PITCH;
      if constexpr (MMA_TYPE == BF16) MMA("bf16.bf16");
      else MMA("f16.f16");
    }
}
