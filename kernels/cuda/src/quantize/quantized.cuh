// The outputs of quant.Quantize, for every kernel that ends in MXFP4. A lane owns an octet, so four share a block.
#pragma once
#include "common/matrix.cuh"

constexpr bool SCALED = Variant::scaled, SCALES_SHUFFLED = Variant::scalesShuffled;

struct Quantized {
  u8 *codes, *scales;  // unless SCALED, values are rounded at scale 1
  Rounding rounding;
  u32 rows, k, blocks;
  u32 scaleRows, scaleCols;  // with padding

  INLINE u8& scaleAt(u32 row, u32 block) const {
    return scales[SCALES_SHUFFLED ? shuffledScaleIndex(row, block, scaleCols) : i64(row) * scaleCols + block];
  }

  // The whole warp calls it. WORDS: 8 divides K.
  template <bool WORDS> INLINE void store(Octet v, u32 row, u32 col, bool wanted) const {
    u32 scale = SCALED ? rounding.scale(largestOfBlocks(v, v) << 16) : 127;
    u32 word = encodeCodes(v, inverseOfScale(scale)) & (scale == E8M0_NAN ? 0 : ~0u);
    wanted &= col < k;
    u8* place = codes + u64(row) * (k / 2) + col / 2;
    if constexpr (WORDS) storeIf(wanted, place, word);
    else
      for_unrolled (int i = 0; i < 4; i++) storeIf(wanted & (col + 2 * i < k), place + i, u8(word >> 8 * i));
    if constexpr (SCALED) storeIf(wanted & (col % 32 == 0), &scaleAt(row, col / 32), u8(scale));
  }

  // The whole grid shares the padding: beside the rows, below them in their last tile, and whole tiles of rows.
  INLINE void clearPadding() const {
    if (!SCALED || (scaleRows == rows && scaleCols == blocks)) return;
    u32 tiledRows = ceilDiv(rows, 32) * 32;
    for (u64 i = threadInGrid(); scaleCols > blocks && i < 8ull * rows; i += threadsInGrid())
      if (u32 block = blocks + i % 8; block < scaleCols) scaleAt(i / 8, block) = 0;
    for (u32 i = threadInGrid(); i < (tiledRows - rows) * scaleCols; i += threadsInGrid())
      scaleAt(rows + i / scaleCols, i % scaleCols) = 0;
    uint4* tiles = (uint4*)(scales + i64(tiledRows) * scaleCols);
    for (i64 i = threadInGrid(); i < i64(scaleRows - tiledRows) * scaleCols / 16; i += threadsInGrid()) tiles[i] = {};
  }
};
