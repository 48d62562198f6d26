// For each format, the grids of quant.RoundBlocks.Grids, and how a value is rounded on one.
#pragma once
#include "quantize/grids.cuh"

struct Grid {
  float scale, step, zero;
};

// Each has COUNT grids. `at` takes a block's range, and `number` says that the block holds no NaN.
template <int FORMAT, int SCALE_TYPE> struct Search;

// Adding the offset leaves the distance between levels in the last place.
INLINE float roundBy(float steps, float offset) { return __fsub_rn(__fadd_rn(steps, offset), offset); }

struct FP4Search {
  static INLINE float nan() { return __uint_as_float(0x7FC00000); }
  static INLINE float largest(float low, float high, bool number) { return number ? fmaxf(fabsf(low), high) : nan(); }

  static INLINE float nearestLevel(float steps, float) {
    steps = fmaxf(fminf(steps, 6.0f), -6.0f);
    return roundBy(steps, fmaxf(__uint_as_float(__float_as_uint(steps) & 0x7F800000), 1.0f) * 0x3p21f);
  }
};

template <int SCALE_TYPE> struct Search<MXFP4, SCALE_TYPE> : FP4Search {
  static constexpr int COUNT = 3;
  static constexpr bool HAS_GLOBAL = false;

  static INLINE Grid at(int index, float low, float high, bool number, float) {
    int usual = Rounding{0x200000, 0}.scale(__float_as_uint(largest(low, high, number)));
    int byte = min(max(usual + (index == 1 ? -1 : index / 2), 1), 253);
    float scale = usual == E8M0_NAN ? nan() : __uint_as_float(byte << 23);
    return {scale, scale, 0};
  }
};

template <int SCALE_TYPE> struct Search<NVFP4, SCALE_TYPE> : FP4Search {
  static constexpr int BELOW = 2, ABOVE = 7, COUNT = BELOW + 1 + ABOVE;
  static constexpr bool HAS_GLOBAL = true;

  static INLINE Grid at(int index, float low, float high, bool number, float global) {
    int usual = nvScale(largest(low, high, number), global);
    int byte = min(max(usual + (index + BELOW) % COUNT - BELOW, 1), 0x7E);
    float scale = usual == E4M3_NAN ? nan() : widen<BF16>(decodeE4M3(byte));
    return {scale, __fmul_rn(scale, global), 0};
  }
};

template <int SCALE_TYPE> struct Search<AWQ, SCALE_TYPE> {
  static constexpr int STEPS = 16, FIRST_STEP = 68, STEP_PARTS = 64, COUNT = 1 + 2 * STEPS;
  static constexpr bool HAS_GLOBAL = false;

  static INLINE Grid at(int index, float low, float high, bool number, float) {
    AWQGrid<SCALE_TYPE> usual(low, high, number);
    auto stored = [](float v) { return widen<SCALE_TYPE>(roundPair<SCALE_TYPE>(v, 0)); };
    float step = stored(usual.step() * (float(FIRST_STEP - (index - 1) / 2) / STEP_PARTS));
    if (index == 0 || !(step >= 0x1p-126f && finite(stored(15 * step))))
      return {usual.step(), usual.step(), usual.zero};
    float below = floorf(7.5f - (low + high) / (2 * step));
    return {step, step, fminf(fmaxf(below + (index - 1) % 2, 0.0f), 15.0f)};
  }

  static INLINE float nearestLevel(float steps, float zero) {
    return roundBy(fmaxf(fminf(steps, 15 - zero), 0 - zero), 0x3p22f);
  }
};
