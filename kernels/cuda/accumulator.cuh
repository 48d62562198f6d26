// A warp's sums for 32 rows of weights by TOKENS tokens, on mma or wgmma.
//
// Weights are operand A, from registers, as two tiles of 16 rows; so M pads only to 8. Lane 4g + t ends with its four
// rows of tokens 8j + 2t and 8j + 2t + 1.
#pragma once
#include "tiling.cuh"

struct Accumulator {
  static constexpr int TOKEN_GROUPS = ceilDiv(TOKENS, 8);
  float sums[2][4 * TOKEN_GROUPS] = {};

  // This thread's form of the address of a span of activations. Whole spans may be added to it.
  static INLINE u32 origin(const Worker& me, u32 x);
  // Adds one octet of each block.
  INLINE void add(Octet (&rows)[4], u32 x, int octet);
  // How many adds may be under way at once. On an H200, two were 2 to 8% faster than one for wide tiles.
  static constexpr int LAG = K_WARPS == 1 && TOKENS >= 64 ? 2 : 1;
  // Return when the activations of all adds have been read, or of all but the last LAG.
  INLINE void awaitEarlier();
  INLINE void awaitAll();

  // A lane's sums as QUADS quads: its four rows of one token.
  static constexpr int QUADS = TOKENS > 1 ? 2 * TOKEN_GROUPS : 1;

  static INLINE u32 tokenOf(const Worker& me, int quad) { return quad / 2 * 8 + 2 * me.t + quad % 2; }

  INLINE float& at(int quad, int row) { return sums[row / 2][quad / 2 * 4 + quad % 2 + row % 2 * 2]; }
  INLINE float4 quad(int quad) { return {at(quad, 0), at(quad, 1), at(quad, 2), at(quad, 3)}; }

  INLINE void addToQuad(int quad, float4 v) { at(quad, 0) += v.x, at(quad, 1) += v.y, at(quad, 2) += v.z, at(quad, 3) += v.w; }
};

#ifdef WGMMA_INSTRUCTION  // its text and operands vary with TOKENS, so the launcher writes them

INLINE u32 Accumulator::origin(const Worker&, u32 x) { return x % 0x40000; }  // without the rank in the cluster

INLINE void Accumulator::add(Octet (&rows)[4], u32 x, int octet) {
  constexpr u64 SWIZZLED_ROWS = 1 << 30 | 1024 / 16;  // 128-byte swizzle, and the distance from one 8 rows to the next
  // Decoding that sank below the fence would make the assembler serialise every wgmma.
  constexpr int WORDS = FP8 ? 2 : 4;
  UNROLL for (Octet& row : rows) UNROLL for (int p = 0; p < WORDS; p++) asm volatile("" : "+r"(row.pair[p]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int piece = 0; piece < PIECES; piece++)
    UNROLL for (int p = 0; p < WORDS; p += 2) {
      u64 descriptor = SWIZZLED_ROWS << 32 | x / 16 + (piece * X_PIECE_BYTES + chunkOffset(0, WORDS * octet + p)) / 16;
      UNROLL for (int tile = 0; tile < 2; tile++) {
        const Octet &upper = rows[2 * tile], &lower = rows[2 * tile + 1];
        asm volatile(WGMMA_INSTRUCTION : WGMMA_SUMS(sums[tile])
                     : "r"(upper.pair[p]), "r"(lower.pair[p]), "r"(upper.pair[p + 1]), "r"(lower.pair[p + 1]), "l"(descriptor));
      }
    }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void Accumulator::awaitEarlier() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LAG) : "memory"); }

INLINE void Accumulator::awaitAll() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : WGMMA_SUMS(sums[0]) :: "memory");
  asm volatile("" : WGMMA_SUMS(sums[1]) :: "memory");
}

#else

#define MMA(TYPE)                                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}," \
      " {%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                    \
      : "r"(upper.pair[p]), "r"(lower.pair[p]), "r"(upper.pair[p + 1]), "r"(lower.pair[p + 1]), "r"(b[p]), "r"(b[p + 1]))

// Below 8 tokens, the spare columns repeat the real ones.
INLINE u32 Accumulator::origin(const Worker& me, u32 x) { return kept(x + chunkOffset(me.lane % 8 % TOKENS, me.lane / 8)); }

INLINE void Accumulator::add(Octet (&rows)[4], u32 x, int octet) {
  u32 mine = (x ^ octet % 2 * 64) + octet / 2 * X_HALF_BYTES;
  UNROLL for (int piece = 0; piece < PIECES; piece++)
    UNROLL for (int j = 0; j < TOKEN_GROUPS; j++) {
      u32 b[4];
      loadMatrices<false>(b, mine + piece * X_PIECE_BYTES + j * 1024);
      UNROLL for (int p = 0; p < 4; p += 2)
        UNROLL for (int tile = 0; tile < 2; tile++) {
          const Octet &upper = rows[2 * tile], &lower = rows[2 * tile + 1];
          float* d = sums[tile] + 4 * j;
          if constexpr (MMA_TYPE == BF16) MMA("bf16");
          else MMA("f16");
        }
    }
}

INLINE void Accumulator::awaitEarlier() {}
INLINE void Accumulator::awaitAll() {}

#endif
