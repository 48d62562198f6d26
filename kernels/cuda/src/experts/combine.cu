// Adds up runs of `slotsInSum` slots' rows, in fp32 and in order, each times its weight if the routing has weights.
// Empty slots add nothing. A warp owns 256 columns of one sum, and its lanes look up a slot each.
#include "experts/routing.cuh"

constexpr int ROW_ACCESS = Variant::rowAccess, OUT_ACCESS = Variant::outAccess, IN_FLIGHT = Variant::inFlight;

struct Params {
  Routing routing;
  Matrix rows, out;
  const u32* rowOfSlot;  // absent if the rows are in the order of the slots
  u32 sums, slotsInSum;
};

extern "C" __global__ void __launch_bounds__(256) combine(const __grid_constant__ Params p) {
  admitNextKernel();
  u32 lane = threadIdx.x % 32, warpsInRow = ceilDiv(p.out.cols, 256);
  u64 warp = threadInGrid() / 32;
  u32 index = warp / warpsInRow, col = warp % warpsInRow * 256 + 8 * lane;
  if (index >= p.sums) return;
  float sum[8] = {};
  for_rolled (u32 first = 0; first < p.slotsInSum; first += 32) {
    u32 slot = index * p.slotsInSum + first + lane, count = min(32, p.slotsInSum - first);
    int myRow = -1;
    float myWeight = 0;
    if (lane < count && p.routing.expertOf(slot) >= 0) {  // the routing is settled: see token_tile.cuh
      myRow = p.rowOfSlot ? p.rowOfSlot[slot] : slot;
      myWeight = p.routing.weights.data ? p.routing.weightOf(slot) : 1;
    }
    awaitEarlierKernels();
    for_rolled (u32 t = 0; t < count; t += IN_FLIGHT) {
      Floats<ROW_ACCESS> rows[IN_FLIGHT];
      for_unrolled (int i = 0; i < IN_FLIGHT; i++) {
        int row = __shfl_sync(ALL_LANES, myRow, t + i);
        rows[i].load(p.rows, row, col, row >= 0);
      }
      for_unrolled (int i = 0; i < IN_FLIGHT; i++) {
        float v[8], weight = __shfl_sync(ALL_LANES, myWeight, t + i);
        rows[i].widenInto(v);
        for_unrolled (int j = 0; j < 8; j++) sum[j] = fmaf(weight, v[j], sum[j]);
      }
    }
  }
  Floats<OUT_ACCESS>::write(p.out, index, col, sum);
}
