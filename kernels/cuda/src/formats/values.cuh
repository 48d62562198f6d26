// Single values of an operand, for gemm_plain.cu. TYPE is that of the activations.
#pragma once
#include "formats/awq.cuh"

// A format that has no decoder of its own does not compile: see decodeScale.
template <int FORMAT, int TYPE, int CODE_LAYOUT, int SCALE_LAYOUT> struct Decoder {
  static INLINE float valueAt(const Operand& o, u32 row, u32 k) {
    u32 code = decodeCodes(o.codePair<CODE_LAYOUT>(row, k / 2) >> k % 2 * 4).pair[0];
    return widen<BF16>(code) * widen<BF16>(decodeScale<FORMAT>(o.scaleByte<SCALE_LAYOUT>(row, k / BLOCK<FORMAT>)));
  }
};

template <int TYPE> struct Decoder<DENSE, TYPE, PLAIN, PLAIN> {
  static INLINE float valueAt(const Operand& o, u32 row, u32 k) { return o.data.get<TYPE>(row, k); }
};

template <int TYPE> struct Decoder<AWQ, TYPE, PLAIN, PLAIN> {
  static INLINE float valueAt(const Operand& o, u32 row, u32 k) { return awqValueAt<TYPE>(o, row, k); }
};
