// quant.ShuffleScales. A thread writes one word of the shuffled layout, or one byte of the plain one.
#include "common/matrix.cuh"

constexpr bool INVERSE = Variant::inverse;

struct Params {
  Matrix plain, shuffled;
  i64 rows, items;
};

extern "C" __global__ void shuffle_scales(const __grid_constant__ Params p) {
  beginKernel();
  u32 cols = p.plain.cols, tilesInRow = ceilDiv(cols, 8);
  for (u64 item = threadInGrid(); item < p.items; item += threadsInGrid()) {
    if constexpr (INVERSE) {
      p.plain.data[item] = p.shuffled.flatByte(shuffledScaleIndex(item / cols, item % cols, cols));
    } else {
      u64 tile = item / 64;
      u32 word = 0;
      for_unrolled (int i = 0; i < 4; i++) {
        i64 row = tile / tilesInRow * 32 + i % 2 * 16 + item % 16;
        u32 col = tile % tilesInRow * 8 + i / 2 * 4 + item % 64 / 16;
        if (row < p.rows && col < cols) word |= u32(p.plain.at<u8>(row, col)) << 8 * i;
      }
      ((u32*)p.shuffled.data)[item] = word;
    }
  }
}
