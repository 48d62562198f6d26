// quant.RoundBlocks. A thread owns one block and tries its grids in turn; neighbouring lanes own neighbouring outputs.
// Until the last pass, the block's place in `levels` holds its errors, so a block may have any size.
#include "common/matrix.cuh"
#include "quantize/grids.cuh"

constexpr int FORMAT = Variant::format, SCALE_TYPE = Variant::scaleType;
constexpr bool HAS_FEEDBACK = Variant::hasFeedback;

struct Params {
  Matrix w, importance, feedback, global, scales;
  float *levels, *zeros, *losses;
  i64 block, items;
};

struct Grid {
  float scale, step, zero;
};

constexpr int NV_BELOW = 2, NV_ABOVE = 7, AWQ_STEPS = 16, AWQ_FIRST_STEP = 68, AWQ_STEP_PARTS = 64;
constexpr int GRIDS = FORMAT == MXFP4 ? 3 : FORMAT == NVFP4 ? NV_BELOW + 1 + NV_ABOVE : 1 + 2 * AWQ_STEPS;

// One of quant.RoundBlocks.Grids. `number` says that the block holds no NaN.
INLINE Grid gridAt(int index, float low, float high, bool number, float global) {
  float nan = __uint_as_float(0x7FC00000), largest = number ? fmaxf(fabsf(low), high) : nan;
  if constexpr (FORMAT == MXFP4) {
    int usual = Rounding{0x200000, 0}.scale(__float_as_uint(largest));
    int byte = min(max(usual + (index == 1 ? -1 : index / 2), 1), 253);
    float scale = usual == E8M0_NAN ? nan : __uint_as_float(byte << 23);
    return {scale, scale, 0};
  } else if constexpr (FORMAT == NVFP4) {
    int usual = nvScale(largest, global), byte = min(max(usual + (index + NV_BELOW) % GRIDS - NV_BELOW, 1), 0x7E);
    float scale = usual == E4M3_NAN ? nan : widen<BF16>(decodeE4M3(byte));
    return {scale, __fmul_rn(scale, global), 0};
  } else {
    AWQGrid<SCALE_TYPE> usual(low, high, number);
    auto stored = [](float v) { return widen<SCALE_TYPE>(roundPair<SCALE_TYPE>(v, 0)); };
    float step = stored(usual.step() * (float(AWQ_FIRST_STEP - (index - 1) / 2) / AWQ_STEP_PARTS));
    if (index == 0 || !(step >= 0x1p-126f && finite(stored(15 * step))))
      return {usual.step(), usual.step(), usual.zero};
    float below = floorf(7.5f - (low + high) / (2 * step));
    return {step, step, fminf(fmaxf(below + (index - 1) % 2, 0.0f), 15.0f)};
  }
}

// Adding the offset leaves the distance between levels in the last place.
INLINE float nearestLevel(float steps, float zero) {
  steps = FORMAT == AWQ ? fmaxf(fminf(steps, 15 - zero), 0 - zero) : fmaxf(fminf(steps, 6.0f), -6.0f);
  float power = fmaxf(__uint_as_float(__float_as_uint(steps) & 0x7F800000), 1.0f);
  float offset = FORMAT == AWQ ? 0x3p22f : power * 0x3p21f;
  return __fsub_rn(__fadd_rn(steps, offset), offset);
}

// Returns the loss. The KEPT pass leaves the levels.
template <bool KEPT> INLINE float tryGrid(const Params& p, i64 first, i64 n, Grid grid) {
  float inverse = 1 / grid.step, loss = 0, *place = p.levels + first * p.w.cols + n;
  auto errorOf = [&](int j) {
    float held = place[i64(j) * p.w.cols];
    return KEPT ? __fsub_rn(p.w.at<float>(first + j, n), __fmul_rn(held, grid.step)) : held;
  };
  for (int i = 0; i < p.block; i++) {
    float weight = p.w.at<float>(first + i, n), target = weight;
    if constexpr (HAS_FEEDBACK) {
#pragma unroll 8
      for (int j = 0; j < i; j++) target = __fadd_rn(target, __fmul_rn(p.feedback.at<float>(first + i, j), errorOf(j)));
    }
    float level = nearestLevel(__fmul_rn(target, inverse), grid.zero), rounded = __fmul_rn(level, grid.step);
    if constexpr (KEPT || HAS_FEEDBACK) place[i64(i) * p.w.cols] = KEPT ? level : __fsub_rn(weight, rounded);
    float miss = __fsub_rn(target, rounded);
    loss = __fadd_rn(loss, __fmul_rn(p.importance.at<float>(0, first + i), __fmul_rn(miss, miss)));
  }
  return loss;
}

extern "C" __global__ void __launch_bounds__(256) round_blocks(const __grid_constant__ Params p) {
  beginKernel();
  for (i64 item = threadInGrid(); item < p.items; item += threadsInGrid()) {
    i64 n = item % p.w.cols, block = item / p.w.cols, first = block * p.block;
    float low = 0, high = 0, global = FORMAT == NVFP4 ? p.global.at<float>(0, n) : 0, least = 0;
    bool number = true;
    for (i64 k = first; k < first + p.block; k++) {
      float v = p.w.at<float>(k, n);
      low = fminf(low, v), high = fmaxf(high, v), number &= v == v;
    }
    Grid best = {};
    for_rolled (int index = 0; index < GRIDS; index++) {
      Grid grid = gridAt(index, low, high, number, global);
      float loss = tryGrid<false>(p, first, n, grid);
      if (index == 0 || loss < least) best = grid, least = loss;
    }
    p.losses[item] = tryGrid<true>(p, first, n, best);
    p.zeros[item] = best.zero;
    p.scales.set<SCALE_TYPE>(block, n, best.scale);
  }
}
