// MXFP4 weights for gemm.cu, decoded to fp16.
//
// fp16 holds the weights of a band of 16 scale bytes. The usual band, from 112 to 127, has the blocks whose largest
// weight is from about 0.0001 to 7. Other blocks count as 0 there, and are multiplied beforehand, band by band. That
// adds only zeros to the other rows, so no row's bits depend on its neighbours.
#pragma once
#include "gemm/weights/mxfp4_scales.cuh"

constexpr int USUAL_BAND = 7;

struct Weights : MXFP4Reader<0xF0, 16 * USUAL_BAND> {
  static constexpr float FACTOR = 0.5f;
  static constexpr bool HAS_BANDS = true;
  u32 factors[LANE_ROWS];

  using MXFP4Reader::MXFP4Reader;

  INLINE void selectBand(u32 band) {
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      factors[r] = scales[r] - 16 * band < 16 ? (scales[r] - 16 * band + 15) * twice(0x400) : 0;
  }

  template <bool> INLINE void prepare(bool) { selectBand(USUAL_BAND); }

  template <bool> INLINE Octet decode(int row, int octet) const {
    return scaled<F16>(unpackCodes<F16>(codes[row][octet]), factors[row]);
  }

  // Calls add(rows, octet, the root of their factor). The whole warp calls it.
  template <class Add> INLINE void forOtherBands(bool inside, Add add) {
    u32 bands = 0;
    for_unrolled (int r = 0; r < LANE_ROWS; r++) {
      bool counts = (codes[r][0] | codes[r][1] | codes[r][2] | codes[r][3]) & 0x77777777 || scales[r] == E8M0_NAN;
      bands |= u32(inside && counts) << scales[r] / 16;
    }
    for_rolled (bands = __reduce_or_sync(ALL_LANES, bands) & ~(1 << USUAL_BAND); bands; bands &= bands - 1) {
      int band = __ffs(bands) - 1;
      selectBand(band);
      for_rolled (int octet = 0; octet < 4; octet++) {
        Octet rows[LANE_ROWS];
        for_unrolled (int r = 0; r < LANE_ROWS; r++) {
          u32(&q)[4] = codes[r], first = q[0];
          rows[r] = scaled<F16>(unpackCodes<F16>(first), inside && scales[r] == E8M0_NAN ? twice(0x7FFF) : factors[r]);
          q[0] = q[1], q[1] = q[2], q[2] = q[3], q[3] = first;  // a rolled loop cannot index registers
        }
        add(rows, octet, widen<BF16>(powerOfTwo(8 * (band - USUAL_BAND))));
      }
    }
  }
};
