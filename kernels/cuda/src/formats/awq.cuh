// AWQ's codes, zero points and scales.
#pragma once
#include "common/matrix.cuh"

// A pair of 16-bit floats whose last place is 1, plus nibble `index` of each half of q.
template <int TYPE> INLINE u32 raisedNibbles(u32 q, int index) {
  return select(q >> 4 * index, twice(TYPE == BF16 ? 0x4300 : 0x6400), twice(0xF));
}

// (q - z) * scale. An FMA with a rounded z * scale would change bits.
template <int TYPE> INLINE u32 decodeAWQ(u32 q, int index, u32 raisedZeros, u32 scales) {
  return mul2<TYPE>(sub2<TYPE>(raisedNibbles<TYPE>(q, index), raisedZeros), scales);
}

// An fp16 scale as two bf16 that add up to it. The low one has at most 3 bits, so its product with q - z is exact.
INLINE u32 splitScale(u32 scale) {
  float whole = widen<F16>(scale), rest = whole - widen<BF16>(__float_as_uint(whole), 1);
  return highHalves(__float_as_uint(rest), __float_as_uint(whole));
}

// (q - z) * scale, rounded once to bf16.
INLINE u32 decodeAWQBySplit(u32 q, int index, u32 raisedZeros, u32 split) {
  u32 steps = sub2<BF16>(raisedNibbles<BF16>(q, index), raisedZeros);
  return fma2<BF16>(steps, spread(split, 1), mul2<BF16>(steps, spread(split, 0)));
}

template <int TYPE> INLINE float awqValueAt(const Operand& o, u32 row, u32 k) {
  u32 group = k / o.group, shift = row % 2 * 16 + row % 8 / 2 * 4;
  int steps = int(o.data.at<u32>(k, row / 8) >> shift & 15) - int(o.zeros.at<u32>(group, row / 8) >> shift & 15);
  return widen<TYPE>(roundPair<TYPE>(steps * o.scales.getAny(group, row), 0));
}
