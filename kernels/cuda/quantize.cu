// quant.Quantize, and quant.GatedQuantize if GATED. A thread loads OCTETS octets, a CTA's width apart, before it
// works on any of them.
#include "quantized.cuh"

enum Activation { SILU, GELU, GELU_TANH };

struct Params {
  Matrix x, gate;  // x is the second half of a gated input
  Quantized out;
};

INLINE float activate(float v) {
  if constexpr (ACTIVATION == GELU) return 0.5f * v * erfcf(-0.70710678f * v);
  float z = ACTIVATION == SILU ? v : v * (1.59576912f + 0.0713548163f * v * v);
  return __fdividef(v, 1.0f + __expf(-z));
}

extern "C" __global__ void __launch_bounds__(256) quantize(const __grid_constant__ Params p) {
  u32 octetsInRow = p.out.blocks * 4, row[OCTETS], col[OCTETS];
  for_unrolled (int i = 0; i < OCTETS; i++) {
    u64 octet = (u64(blockIdx.x) * OCTETS + i) * 256 + threadIdx.x;
    row[i] = octet / octetsInRow;
    col[i] = octet % octetsInRow * 8;
    if constexpr (OCTETS == 1) row[i] = kept(row[i]), col[i] = kept(col[i]);
  }
  beginKernel();

  Floats<X_ACCESS> x[OCTETS], gate[OCTETS];
  for_unrolled (int i = 0; i < OCTETS; i++) {
    x[i].load(p.x, row[i], col[i], row[i] < p.out.rows);
    if constexpr (GATED) gate[i].load(p.gate, row[i], col[i], row[i] < p.out.rows);
  }
  p.out.clearPadding();
  for_unrolled (int i = 0; i < OCTETS; i++) {
    Octet values = x[i].narrowed();
    if constexpr (GATED) {
      float v[8], gates[8];
      x[i].widenInto(v);
      gate[i].widenInto(gates);
      for_unrolled (int j = 0; j < 8; j++) v[j] *= activate(gates[j]);
      values = narrowedToOdd(v);
    }
    p.out.store<X_ACCESS >= VECTOR>(values, row[i], col[i], row[i] < p.out.rows);
  }
}
