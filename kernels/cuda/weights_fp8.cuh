// MXFP4 weights for gemm.cu, decoded to E4M3 for precision="fp8".
//
// Each row's largest scale is taken out and counts as 2^6. Blocks down to 2^-14 of it stay exact; smaller ones are
// rounded, and vanish below 2^-18. stage_fp8.cu finds those scales, and treats the activations alike.
#pragma once
#include "stage_fp4.cuh"

struct Weights : FP4Reader {
  uint2 table;       // in lane d: the eight magnitudes of a block whose scale is 2^-d of the largest
  u32 largest;       // the scale bytes of this lane's rows
  uint2 magnitudes[4];

  INLINE explicit Weights(const Worker& me) : FP4Reader(me) {
    float s = widen<BF16>(powerOfTwo(6 - int(me.lane)));
    table = {roundToE4M3(0, 0.5f * s, s, 1.5f * s), roundToE4M3(2 * s, 3 * s, 4 * s, 6 * s)};
  }

  INLINE void beginTile(const Product& p, const Worker& me, u32 firstRow) {
    largest = *(u32*)(p.rowScales + firstRow + 32 * me.rowWarp + 4 * me.g);
  }

  INLINE u32 largestOf(int row) const { return __byte_perm(largest, 0, 0x4440 + row); }

  template <bool> INLINE void prepare(bool) {
    UNROLL for (int r = 0; r < 4; r++) {
      u32 below = min(largestOf(r) - scales[r], 31);
      magnitudes[r] = {__shfl_sync(ALL_LANES, table.x, below), __shfl_sync(ALL_LANES, table.y, below)};
    }
  }

  // Values 0 to 3 and 4 to 7, as bytes in the first two words.
  template <bool> INLINE Octet decode(int row, int octet) const {
    u32 q = codes[row][octet], indices = q & 0x77777777;
    auto half = [&](u32 indices, u32 signOrder) {
      return permute(magnitudes[row].x, magnitudes[row].y, indices) | permute(q << 4, q, signOrder) & 0x80808080;
    };
    return {half(indices, 0x5140), half(indices >> 16, 0x7362)};
  }

  INLINE float4 finish(const Product& p, const Worker&, u32 token, float4 sums) const {
    float factor = p.tokenFactors[token];
    auto restored = [&](float sum, int row) { return sum * 0x1p-12f * (factor * widen<BF16>(decodeE8M0(largestOf(row)))); };
    return {restored(sums.x, 0), restored(sums.y, 1), restored(sums.z, 2), restored(sums.w, 3)};
  }
};
