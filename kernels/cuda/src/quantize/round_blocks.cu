// quant.RoundBlocks. A thread owns one block and tries its grids in turn; neighbouring lanes own neighbouring outputs.
// Until the last pass, the block's place in `levels` holds its errors, so a block may have any size.
#include "common/matrix.cuh"
#include "quantize/searches.cuh"

constexpr int SCALE_TYPE = Variant::scaleType;
using Grids = Search<Variant::format, SCALE_TYPE>;
constexpr bool HAS_FEEDBACK = Variant::hasFeedback;

struct Params {
  Matrix w, importance, feedback, global, scales;
  float *levels, *zeros, *losses;
  i64 block, items;
};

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
    float level = Grids::nearestLevel(__fmul_rn(target, inverse), grid.zero), rounded = __fmul_rn(level, grid.step);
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
    float low = 0, high = 0, global = Grids::HAS_GLOBAL ? p.global.at<float>(0, n) : 0, least = 0;
    bool number = true;
    for (i64 k = first; k < first + p.block; k++) {
      float v = p.w.at<float>(k, n);
      low = fminf(low, v), high = fmaxf(high, v), number &= v == v;
    }
    Grid best = {};
    for_rolled (int index = 0; index < Grids::COUNT; index++) {
      Grid grid = Grids::at(index, low, high, number, global);
      float loss = tryGrid<false>(p, first, n, grid);
      if (index == 0 || loss < least) best = grid, least = loss;
    }
    p.losses[item] = tryGrid<true>(p, first, n, best);
    p.zeros[item] = best.zero;
    p.scales.set<SCALE_TYPE>(block, n, best.scale);
  }
}
