// A warp's sums for its rows of weights by TOKENS tokens, on mma or wgmma.
//
// Weights are operand A, from registers, as tiles of 16 rows; so M pads only to 8. Lane 4g + t ends with its rows of
// tokens 8j + 2t and 8j + 2t + 1.
#pragma once
#include "gemm/mma/mma.cuh"

// A span of activations in shared memory, in the form in which this thread gives it to the tensor cores.
struct SpanOfX {
#ifdef WGMMA_OF_WIDTH
  u64 bits;  // a descriptor

  // The address loses the rank in the cluster. If the assembler knew the high word, it would set it for each wgmma.
  static INLINE SpanOfX at(const Consumer&, u32 address) {
    constexpr u32 SWIZZLED_ROWS = 1 << 30 | 1024 / 16;  // by 128 bytes, and the distance from one 8 rows to the next
    return {u64(uniform(SWIZZLED_ROWS * opaqueOne())) << 32 | uniform(address % 0x40000 / 16)};
  }
  INLINE SpanOfX advanced(u32 bytes, u32 times = 1) const { return {bits + u64(bytes / 16) * times}; }
#else
  u32 bits;

  static INLINE SpanOfX at(const Consumer& me, u32 address) { return {kept(mmaOrigin(me, address))}; }
  INLINE SpanOfX advanced(u32 bytes, u32 times = 1) const { return {bits + bytes * times}; }
#endif
};

struct Accumulator {
  static constexpr int TOKEN_GROUPS = ceilDiv(TOKENS, 8), TILES = LANE_ROWS / 2, IN_TILE = 4 * TOKEN_GROUPS;
  static constexpr int SUMS = TILES * IN_TILE;
  float sums[SUMS] = {};

  // Adds one octet of each block, for the first `width` tokens.
  INLINE void add(Octet (&rows)[LANE_ROWS], SpanOfX x, int octet, u32 width);
  // How many adds may be under way at once. On an H200, two were 2 to 8% faster than one for wide tiles.
  static constexpr int LAG = K_WARPS == 1 && TOKENS >= 64 ? 2 : 1;
  // Return when the activations of all adds have been read, or of all but the last LAG.
  INLINE void awaitEarlier();
  INLINE void awaitAll();

  // Adds an octet times the square of `root`, always by mma. No other add may be under way.
  INLINE void addScaled(Octet (&rows)[LANE_ROWS], u32 x, int octet, float root) {
    for_unrolled (int group = 0; group < TOKEN_GROUPS; group++) {
      float part[4 * TILES] = {};
      mma<4>(part, rows, activationsAt(x, octet, group));
      for_unrolled (int i = 0; i < 4 * TILES; i++) {
        float& sum = sums[i / 4 * IN_TILE + 4 * group + i % 4];
        sum = fmaf(part[i] * root, root, sum);
      }
      // Ends a basic block. The assembler would take on more groups at once, and spill.
      if (group % 4 == 3 && kept(opaqueOne()) == 0) return;
    }
  }

  // Results are stored as QUADS quads: four lines of token firstToken + tokenStep. A lane with two rows holds them for
  // two tokens, until `inLines` trades with the neighbouring g.
  static constexpr int QUADS = TOKENS > 1 ? SUMS / 4 : 1;

  static INLINE u32 firstToken(const Consumer& me) { return 2 * me.t + (TILES == 1 ? me.g % 2 : 0); }
  static constexpr __device__ int tokenStep(int quad) { return quad / TILES * 8 + quad % TILES; }

  static INLINE float4 inLines(const Consumer& me, float4 v) {
    if constexpr (TILES > 1) return v;
    bool odd = me.g % 2;
    float a = __shfl_xor_sync(ALL_LANES, odd ? v.x : v.y, 4), b = __shfl_xor_sync(ALL_LANES, odd ? v.z : v.w, 4);
    return odd ? float4{a, b, v.y, v.w} : float4{v.x, v.z, a, b};
  }

  INLINE float& at(int quad, int i) {
    return sums[TILES == 1 ? 4 * quad + i : i / 2 * IN_TILE + quad / 2 * 4 + quad % 2 + i % 2 * 2];
  }

  INLINE float4 quad(int quad) { return {at(quad, 0), at(quad, 1), at(quad, 2), at(quad, 3)}; }

  INLINE void addToQuad(int quad, float4 v) {
    at(quad, 0) += v.x, at(quad, 1) += v.y, at(quad, 2) += v.z, at(quad, 3) += v.w;
  }
};

#ifdef WGMMA_OF_WIDTH  // its text and operands vary with the width, so the launcher writes them

template <int WIDTH> INLINE void wgmma(float* sums, Octet (&rows)[LANE_ROWS], SpanOfX x, int octet, u32 width) {
  if constexpr (WIDTH > WIDTH_STEP)
    if (__builtin_expect(width < WIDTH, 0)) return wgmma<WIDTH - WIDTH_STEP>(sums, rows, x, octet, width);
  constexpr int WORDS = FP8 ? 2 : 4;
  // The operands must be complete before the fence.
  for_unrolled (Octet& row : rows)
    for_unrolled (int p = 0; p < WORDS; p++) asm volatile("" : "+r"(row.pair[p]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  for_unrolled (int p = 0; p < WORDS; p += 2) {
    u64 descriptor = x.advanced(chunkOffset(0, WORDS * octet + p)).bits;
    for_unrolled (int tile = 0; tile < Accumulator::TILES; tile++) {
      const Octet &upper = rows[2 * tile], &lower = rows[2 * tile + 1];
      WGMMA_OF_WIDTH(WIDTH, (sums + tile * Accumulator::IN_TILE), "r"(upper.pair[p]), "r"(lower.pair[p]),
                     "r"(upper.pair[p + 1]), "r"(lower.pair[p + 1]), "l"(descriptor));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void Accumulator::add(Octet (&rows)[LANE_ROWS], SpanOfX x, int octet, u32 width) {
  wgmma<TOKENS>(sums, rows, x, octet, width);
}

INLINE void Accumulator::awaitEarlier() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LAG) : "memory"); }

INLINE void Accumulator::awaitAll() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : WGMMA_SUMS(sums)::"memory");
  if constexpr (TILES > 1) asm volatile("" : WGMMA_SUMS((sums + IN_TILE))::"memory");
}

#else

INLINE void Accumulator::add(Octet (&rows)[LANE_ROWS], SpanOfX x, int octet, u32) {
  for_unrolled (int group = 0; group < TOKEN_GROUPS; group++)
    mma<IN_TILE>(sums + 4 * group, rows, activationsAt(x.bits, octet, group));
}

INLINE void Accumulator::awaitEarlier() {}
INLINE void Accumulator::awaitAll() {}

#endif
