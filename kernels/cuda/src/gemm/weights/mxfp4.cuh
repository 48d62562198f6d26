// MXFP4 weights for gemm.cu, decoded to bf16.
//
// Unpacked codes are 2^-126 times their values. For scale bytes below 128 one factor makes up for that and applies
// the scale. Larger ones, which trained weights hardly have, take two.
#pragma once
#include "gemm/weights/mxfp4_scales.cuh"

struct Weights : MXFP4Reader<0x80, 0> {
  u32 factors[LANE_ROWS];

  using MXFP4Reader::MXFP4Reader;

  // Codes past the end are 0, so only a NaN in the padding of the scales could do harm.
  template <bool UNUSUAL> INLINE void prepare(bool inside) {
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      factors[r] = UNUSUAL ? decodeE8M0(inside ? scales[r] : 0) : scales[r] * twice(0x80) + powerOfTwo(-1);
  }

  template <bool UNUSUAL> INLINE Octet decode(int row, int octet) const {
    Octet values = UNUSUAL ? decodeCodes(codes[row][octet]) : unpackCodes<BF16>(codes[row][octet]);
    return scaled<BF16>(values, CodeOrder::scalesOf(octet, factors[row]));
  }
};
