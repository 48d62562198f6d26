// The outputs of quant.Quantize, for every kernel that ends in MXFP4. A lane owns an octet, so four share a block.
#pragma once
#include "matrix.cuh"

struct Quantized {
  u8 *codes, *scales;  // without scales, values are rounded at scale 1
  Rounding rounding;
  u32 rows, k, blocks;
  u32 scaleRows, scaleCols;  // with padding
  int shuffled;

  INLINE u8& scaleAt(u32 row, u32 block) const {
    return scales[shuffled ? shuffledScaleIndex(row, block, scaleCols) : i64(row) * scaleCols + block];
  }

  // The whole warp calls it. WORDS: 8 divides K.
  template <bool WORDS> INLINE void store(Octet v, u32 row, u32 col, bool wanted) const {
    u32 scale = scales ? rounding.scale(largestOfBlock(v)) : 127;
    u32 word = scale == E8M0_NAN ? 0 : encodeCodes(v, inverseOfScale(scale));
    if (!wanted || col >= k) return;
    u8* place = codes + i64(row) * (k / 2) + col / 2;
    if constexpr (WORDS) *(u32*)place = word;
    else UNROLL for (int i = 0; i < 4; i++) if (col + 2 * i < k) place[i] = word >> 8 * i;
    if (scales && col % 32 == 0) scaleAt(row, col / 32) = scale;
  }

  // The whole grid shares the padding: beside the rows, below them in their last tile, and whole tiles of rows.
  INLINE void clearPadding() const {
    if (!scales || (scaleRows == rows && scaleCols == blocks)) return;
    u32 tiledRows = ceilDiv(rows, 32) * 32;
    for (u64 i = threadInGrid(); scaleCols > blocks && i < 8ull * rows; i += threadsInGrid())
      if (u32 block = blocks + i % 8; block < scaleCols) scaleAt(i / 8, block) = 0;
    for (u32 i = threadInGrid(); i < (tiledRows - rows) * scaleCols; i += threadsInGrid())
      scaleAt(rows + i / scaleCols, i % scaleCols) = 0;
    uint4* tiles = (uint4*)(scales + i64(tiledRows) * scaleCols);
    for (i64 i = threadInGrid(); i < i64(scaleRows - tiledRows) * scaleCols / 16; i += threadsInGrid()) tiles[i] = {};
  }
};
