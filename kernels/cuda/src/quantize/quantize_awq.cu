// quant.QuantizeAWQ. A thread owns one group of one row; eight neighbouring lanes make a word together.
#include "common/matrix.cuh"

constexpr int SCALE_TYPE = Variant::scaleType;

struct Params {
  Matrix w;
  u32* codes;
  u16* scales;
  u32* zeros;
  i64 rows, group, groups;
};

INLINE float nearestNibble(float steps, float zero) {
  return steps == steps ? fminf(fmaxf(rintf(steps) + zero, 0.0f), 15.0f) : 0.0f;
}

constexpr float SMALL_RANGE = 1e-5f, LARGEST = SCALE_TYPE == F16 ? 65504.0f : 0x1.FEp127f;

// Before it is rounded to SCALE_TYPE.
INLINE float stepOf(float low, float high) {
  float width = high - low;
  if (width == 0) return SMALL_RANGE / 15.0f;
  if (width < SMALL_RANGE && SCALE_TYPE == F16) return ceilf(width * 0x1p24f / 15.0f) * 0x1p-24f;
  return isinf(width) ? high / 15.0f - low / 15.0f : fmaxf(width / 15.0f, 0x1p-126f);
}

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
    u32 scale = number && fmaxf(-low, high) <= LARGEST ? roundPair<SCALE_TYPE>(stepOf(low, high), 0) : 0x7FFF;
    float zero = nearestNibble(-low / widen<SCALE_TYPE>(scale), 0), reach = fmaxf(zero, 15 - zero);
    if (reach * widen<SCALE_TYPE>(scale) > LARGEST) scale = roundPair<SCALE_TYPE>(LARGEST / reach * (1 - 0x1p-8f), 0);
    float step = widen<SCALE_TYPE>(scale);
    p.scales[item] = scale;
    storeWord(p.zeros, item, zero);
    for (i64 k = first; k < first + p.group; k++)
      storeWord(p.codes, k * p.rows + row, nearestNibble(p.w.getAny(row, k) / step, zero));
  }
}
