// Finds the spans of MXFP4 weights that have an unusual scale: a byte whose bits in MASK differ from those of USUAL.
#pragma once
#include "gemm/weights/fp4_tiles.cuh"

template <u32 MASK, u32 USUAL> struct MXFP4Reader : FP4Reader {
  u32 groupOffset;

  // With wgmma, every warp looks at the scales of all four, which are a run in each part of each plane. Two short runs
  // take one load.
  static constexpr int RUNS = PARTS * ScaleTile::PLANES, RUN_PITCH = ScaleTile::BYTES / RUNS;
  static constexpr int RUN_BYTES = RUN_PITCH * 4 / ROW_WARPS, RUNS_AT_ONCE = RUN_BYTES < 32 * 16 ? PARTS : 1;

  INLINE MXFP4Reader(const Operand& w, const Consumer& me) : FP4Reader(w, me) {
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
          for_unrolled (u32 word : words) bits |= word ^ USUAL * 0x01010101;
        }
    } else {
      for_unrolled (u32 scale : scales) bits |= scale ^ USUAL;
    }
    return __any_sync(ALL_LANES, bits & MASK * 0x01010101);
  }
};
