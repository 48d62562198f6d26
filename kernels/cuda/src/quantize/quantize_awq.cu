// quant.QuantizeAWQ. A thread owns one group of one row; eight neighbouring lanes make a word together.
#include "common/matrix.cuh"
#include "quantize/grids.cuh"

constexpr int SCALE_TYPE = Variant::scaleType;

struct Params {
  Matrix w;
  u32* codes;
  u16* scales;
  u32* zeros;
  i64 rows, group, groups;
};

INLINE void storeWord(u32* words, i64 index, float nibble) {
  u32 column = threadIdx.x % 8, lanes = 0xFFu << threadIdx.x % 32 / 8 * 8;
  u32 word = u32(nibble) << (column % 2 * 16 + column / 2 * 4);
  for_unrolled (int distance = 1; distance < 8; distance *= 2) word |= __shfl_xor_sync(lanes, word, distance);
  if (column == 0) words[index / 8] = word;
}

extern "C" __global__ void quantize_awq(const __grid_constant__ Params p) {
  beginKernel();
  for (i64 item = threadInGrid(); item < p.groups * p.rows; item += threadsInGrid()) {
    i64 row = item % p.rows, first = item / p.rows * p.group;
    float low = 0, high = 0;
    bool number = true;
    for (i64 k = first; k < first + p.group; k++) {
      float v = p.w.getAny(row, k);
      low = fminf(low, v), high = fmaxf(high, v), number &= v == v;
    }
    AWQGrid<SCALE_TYPE> grid(low, high, number);
    p.scales[item] = grid.scale;
    storeWord(p.zeros, item, grid.zero);
    for (i64 k = first; k < first + p.group; k++)
      storeWord(p.codes, k * p.rows + row, nearestNibble(p.w.getAny(row, k) / grid.step(), grid.zero));
  }
}
