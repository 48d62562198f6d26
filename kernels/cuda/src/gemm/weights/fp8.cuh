// MXFP4 weights for gemm.cu, decoded to E4M3 for precision="fp8".
//
// Each row's largest scale is taken out and counts as 2^6. Blocks down to 2^-13 of it stay exact; smaller ones are
// rounded, and vanish below 2^-17. prepare_fp8.cu finds those scales, and treats the activations alike.
#pragma once
#include "gemm/weights/fp4_tiles.cuh"

// v >> 16 and a + 2 * b, in forms that run on the multiplier. The assembler would turn a constant 2 into a shift.
INLINE u32 highHalf(u32 v) { return __dp2a_lo(v, 0x100u, 0u); }
INLINE u32 addDouble(u32 a, u32 b) { return a + b * (opaqueOne() + 1); }

struct Weights : FP4Reader {
  uint2 table;             // in lane d: the eight magnitudes of a block whose scale is 2^-d of the largest
  u32 largest[LANE_ROWS];  // scale bytes
  uint2 positives[LANE_ROWS], halvedNegatives[LANE_ROWS];
  u32 tokenFactors[TOKENS / 64];  // in lane l: those of tokens 2l and 2l + 1, and so on every 64
  static_assert(LANE_ROWS == 2 && TOKENS % 64 == 0);

  INLINE Weights(const Operand& w, const Consumer& me) : FP4Reader(w, me) {
    // Whole multiples of 2^-8 have even bytes, which decode needs.
    auto at = [&](float v) { return rintf(v * widen<BF16>(powerOfTwo(14 - int(me.lane)))) * 0x1p-8f; };
    table = {roundToE4M3(0, at(0.5f), at(1), at(1.5f)), roundToE4M3(at(2), at(3), at(4), at(6))};
  }

  INLINE void beginTile(const Product& p, const Consumer& me, u32 firstRow, u32 firstToken) {
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      largest[r] = p.rowScales[firstRow + WARP_ROWS * me.rowWarp + LANE_ROWS * me.g + r];
    for_unrolled (int i = 0; i < TOKENS / 64; i++)
      tokenFactors[i] = ((u32*)(p.tokenFactors + firstToken))[32 * i + me.lane];
  }

  template <bool> INLINE void prepare(bool) {
    for_unrolled (int r = 0; r < LANE_ROWS; r++) {
      u32 below = min(largest[r] - scales[r], 31);
      positives[r] = {__shfl_sync(ALL_LANES, table.x, below), __shfl_sync(ALL_LANES, table.y, below)};
      halvedNegatives[r] = {(positives[r].x >> 1) + 0x40404040, (positives[r].y >> 1) + 0x40404040};
    }
  }

  // Values 0 to 3 and 4 to 7, as bytes in the first two words. Where a selector's sign bit is set, prmt gives 0 for
  // a byte below 128; so each of two look-ups serves one sign. Half of this runs beside the logic unit, which bounds
  // the plainer way of merging in the signs.
  template <bool> INLINE Octet decode(int row, int octet) const {
    u32 q = codes[row][octet], flipped = q ^ 0x88888888;
    auto four = [&](u32 q, u32 flipped) {
      return addDouble(permute(positives[row].x, positives[row].y, q),
                       permute(halvedNegatives[row].x, halvedNegatives[row].y, flipped));
    };
    return {four(q, flipped), four(highHalf(q), highHalf(flipped))};
  }

  INLINE void endTile(const Consumer& me, float* sums) const {
    float rowFactors[LANE_ROWS];
    for_unrolled (int r = 0; r < LANE_ROWS; r++) rowFactors[r] = widen<BF16>(decodeE8M0(largest[r]));
    for_unrolled (int j = 0; j < TOKENS / 8; j++) {
      u32 pair = __shfl_sync(ALL_LANES, tokenFactors[j / 8], 4 * j + me.t);
      for_unrolled (int i = 0; i < 4; i++)
        sums[4 * j + i] = sums[4 * j + i] * 0x1p-12f * (widen<BF16>(pair, i % 2) * rowFactors[i / 2]);
    }
  }
};
