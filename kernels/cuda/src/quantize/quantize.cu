// quant.Quantize, and quant.GatedQuantize if GATED. LANES neighbouring lanes share a run of a row. Each loads OCTETS
// octets of it before it works on any, and finds all of them from one division. A warp has the same run of STACK rows,
// whose scales, if shuffled, lie in the same sectors.
#include "common/activation.cuh"
#include "quantize/quantized.cuh"

constexpr int X_ACCESS = Variant::xAccess, ACTIVATION = Variant::activation;
constexpr bool GATED = Variant::gated;
constexpr int LANES = Variant::lanes, OCTETS = Variant::octets, STACK = Variant::stack, RUN = 8 * LANES * OCTETS;

struct Params {
  Matrix x, gate;  // x is the second half of a gated input
  Quantized out;
};

extern "C" __global__ void __launch_bounds__(256) quantize(const __grid_constant__ Params p) {
  u64 run = u64(threadInGrid()) / (LANES * STACK);
  u32 runsInRow = ceilDiv(p.out.k, RUN), row = u32(run / runsInRow) * STACK + threadIdx.x / LANES % STACK;
  u32 col = u32(run % runsInRow) * RUN + threadIdx.x % LANES * 8;
  if constexpr (OCTETS == 1) row = kept(row), col = kept(col);
  beginKernel();

  Floats<X_ACCESS> x[OCTETS], gate[OCTETS];
  for_unrolled (int i = 0; i < OCTETS; i++) {
    x[i].load(p.x, row, col, row < p.out.rows, i * LANES);
    if constexpr (GATED) gate[i].load(p.gate, row, col, row < p.out.rows, i * LANES);
  }
  p.out.clearPadding();
  for_unrolled (int i = 0; i < OCTETS; i++) {
    Octet values = x[i].narrowed();
    if constexpr (GATED) {
      float v[8], gates[8];
      x[i].widenInto(v);
      gate[i].widenInto(gates);
      for_unrolled (int j = 0; j < 8; j++) v[j] *= activate<ACTIVATION>(gates[j]);
      values = narrowedToOdd(v);
    }
    p.out.store<X_ACCESS >= VECTOR>(values, row, col + 8 * i * LANES, row < p.out.rows);
  }
}
