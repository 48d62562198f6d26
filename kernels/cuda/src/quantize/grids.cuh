// The scales that rounding to nearest gives a block of NVFP4 or AWQ.
#pragma once
#include "formats/fp4.cuh"

INLINE bool finite(float v) { return fabsf(v) < __uint_as_float(0x7F800000); }

constexpr u32 E4M3_NAN = 0x7F;

// Of a value from 2^-9 to 448. Scaled so, E4M3's subnormals are fp32's, 20 bits higher up.
INLINE u32 encodeE4M3(float v) {
  float power = fmaxf(__uint_as_float(__float_as_uint(v) & 0x7F800000), 0x1p-6f), offset = power * 0x1p20f;
  return __float_as_uint(__fsub_rn(__fadd_rn(v, offset), offset) * 0x1p-120f) >> 20;
}

// quant.NVScale.
INLINE u32 nvScale(float largest, float global) {
  float ideal = largest / (6.0f * global);
  if (!finite(largest) || ideal != ideal) return E4M3_NAN;
  return encodeE4M3(ideal == 0 ? 1.0f : fminf(fmaxf(ideal, 0x1p-9f), 448.0f));
}

INLINE float nearestNibble(float steps, float zero) {
  return steps == steps ? fminf(fmaxf(rintf(steps) + zero, 0.0f), 15.0f) : 0.0f;
}

// quant.QuantizeAWQ.Grid. `number` says that the group holds no NaN.
template <int TYPE> struct AWQGrid {
  static constexpr float SMALL_RANGE = 1e-5f, LARGEST = TYPE == F16 ? 65504.0f : 0x1.FEp127f;
  u32 scale;  // the bits of a TYPE
  float zero;

  INLINE AWQGrid(float low, float high, bool number) {
    scale = number && fmaxf(-low, high) <= LARGEST ? roundPair<TYPE>(unroundedStep(low, high), 0) : 0x7FFF;
    zero = nearestNibble(-low / step(), 0);
    float reach = fmaxf(zero, 15 - zero);
    if (reach * step() > LARGEST) scale = roundPair<TYPE>(LARGEST / reach * (1 - 0x1p-8f), 0);
  }

  INLINE float step() const { return widen<TYPE>(scale); }

  static INLINE float unroundedStep(float low, float high) {
    float width = high - low;
    if (width == 0) return SMALL_RANGE / 15.0f;
    if (width < SMALL_RANGE && TYPE == F16) return ceilf(width * 0x1p24f / 15.0f) * 0x1p-24f;
    return isinf(width) ? high / 15.0f - low / 15.0f : fmaxf(width / 15.0f, 0x1p-126f);
  }
};
