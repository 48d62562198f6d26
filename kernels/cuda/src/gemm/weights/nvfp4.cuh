// NVFP4 weights for gemm.cu, decoded to bf16 or fp16: exactly, but FACTOR times too small, as no larger scale fits.
#pragma once
#include "gemm/weights/fp4_tiles.cuh"

struct Weights : FP4Reader {
  static constexpr float FACTOR = MMA_TYPE == BF16 ? 256 : 128;

  using FP4Reader::FP4Reader;

  template <bool> INLINE void prepare(bool) {
    for_unrolled (u32& pair : scales) pair = decodeRaisedE4M3<MMA_TYPE>(pair);
  }

  template <bool> INLINE Octet decode(int row, int octet) const {
    Octet v = unpackCodes<MMA_TYPE>(codes[row][octet]);
    u32 both = CodeOrder::scalesOf(octet, scales[row]);
    for_unrolled (int p = 0; p < 4; p++)
      v.pair[p] = mul2<MMA_TYPE>(v.pair[p], spread(both, (K_IN_ORDER ? p : octet) / 2));
    return v;
  }
};
