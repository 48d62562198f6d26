// MXFP4 weights for gemm.cu, decoded to bf16.
//
// Unpacked codes are 2^-126 times their values. For scale bytes below 128 one factor makes up for that and applies
// the scale. Larger ones, which trained weights hardly have, take two.
#pragma once
#include "gemm/weights/fp4_tiles.cuh"

struct Weights : FP4Reader {
  u32 groupOffset, factors[LANE_ROWS];

  // With wgmma, every warp looks at the scales of all four, which are a run in each part of each plane. Two short runs
  // take one load.
  static constexpr int RUNS = PARTS * ScaleTile::PLANES, RUN_PITCH = ScaleTile::BYTES / RUNS;
  static constexpr int RUN_BYTES = RUN_PITCH * 4 / ROW_WARPS, RUNS_AT_ONCE = RUN_BYTES < 32 * 16 ? PARTS : 1;

  INLINE Weights(const Operand& w, const Consumer& me) : FP4Reader(w, me) {
    if constexpr (WGMMA)
      groupOffset = kept(CodeTile::BYTES + me.rowWarp / 4 * RUN_BYTES + 16 * me.lane % RUN_BYTES +
                         16 * me.lane / RUN_BYTES % RUNS_AT_ONCE * RUN_PITCH);
  }

  INLINE bool unusual(u32 place) const {
    u32 bits = 0;
    if constexpr (WGMMA) {
      for_unrolled (int run = 0; run < RUNS; run += RUNS_AT_ONCE)
        for_unrolled (int offset = 0; offset < RUN_BYTES; offset += 32 * 16) {
          u32 words[4];
          loadShared(words, place + groupOffset + run * RUN_PITCH + offset);
          for_unrolled (u32 word : words) bits |= word;
        }
    } else {
      for_unrolled (u32 scale : scales) bits |= scale;
    }
    return __any_sync(ALL_LANES, bits & 0x80808080);
  }

  // Codes past the end are 0, so only a NaN in the padding of the scales could do harm.
  template <bool UNUSUAL> INLINE void prepare(bool inside) {
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      factors[r] = UNUSUAL ? decodeE8M0(inside ? scales[r] : 0) : scales[r] * twice(0x80) + powerOfTwo(-1);
  }

  template <bool UNUSUAL> INLINE Octet decode(int row, int octet) const {
    return scaled<BF16>(UNUSUAL ? decodeCodes(codes[row][octet]) : unpackCodes<BF16>(codes[row][octet]), factors[row]);
  }
};
