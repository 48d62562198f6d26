// quant.NormQuantize. A CTA owns a row, and holds OCTETS octets of it in each thread. A longer row is read twice.
#include "quantize/quantized.cuh"
#include "common/reduce.cuh"

constexpr int THREADS = Variant::threads, OCTETS = Variant::octets;

struct Norm {
  Matrix x, residual, weight, out, sum;
  float epsilon;
};

struct Params {
  Norm first, second;
  Quantized out;
};

// An access of 0 means that the matrix is absent. `use` gets each normalised octet, from every thread.
template <class Access, class Use> INLINE void normalise(const Norm& n, u32 row, Use use) {
  constexpr int X = Access::x, RESIDUAL = Access::residual, WEIGHT = Access::weight, OUT = Access::out,
                SUM = Access::sum;
  constexpr int RUN = 8 * THREADS * OCTETS;
  float v[OCTETS][8];
  auto read = [&](u32 first) {
    Floats<X> x[OCTETS];
    Floats<RESIDUAL ? RESIDUAL : X> residual[OCTETS];
    for_unrolled (int i = 0; i < OCTETS; i++) {
      x[i].load(n.x, row, first + 8 * threadIdx.x, true, i * THREADS);
      if constexpr (RESIDUAL != 0) residual[i].load(n.residual, row, first + 8 * threadIdx.x, true, i * THREADS);
    }
    for_unrolled (int i = 0; i < OCTETS; i++) {
      x[i].widenInto(v[i]);
      if constexpr (RESIDUAL != 0) {
        float more[8];
        residual[i].widenInto(more);
        for_unrolled (int j = 0; j < 8; j++) v[i][j] += more[j];
      }
    }
  };

  float squares = 0;
  for_rolled (u32 first = 0; first < n.x.cols; first += RUN) {
    read(first);
    for_unrolled (auto& octet : v)
      for_unrolled (float value : octet) squares += value * value;
  }
  float factor = rsqrtf(overCTA(squares, Sum{}) / n.x.cols + n.epsilon);

  // Backwards, since the last run is still in registers.
  for_rolled (u32 first = (n.x.cols - 1) / RUN * RUN;; read(first -= RUN)) {
    Floats<WEIGHT> weights[OCTETS];
    for_unrolled (int i = 0; i < OCTETS; i++) weights[i].load(n.weight, 0, first + 8 * threadIdx.x, true, i * THREADS);
    for_unrolled (int i = 0; i < OCTETS; i++) {
      u32 col = first + 8 * (i * THREADS + threadIdx.x);
      float weight[8];
      weights[i].widenInto(weight);
      if constexpr (SUM != 0) Floats<SUM>::write(n.sum, row, col, v[i]);
      // A column past the end must stay 0, also if the factor is not finite.
      for_unrolled (int j = 0; j < 8; j++) v[i][j] *= col + (X >= VECTOR ? 0 : j) < n.x.cols ? factor : 0.0f;
      for_unrolled (int j = 0; j < 8; j++) v[i][j] *= weight[j];
      if constexpr (OUT != 0) Floats<OUT>::write(n.out, row, col, v[i]);
      use(v[i], col);
    }
    if (first == 0) return;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) norm_quantize(const __grid_constant__ Params p) {
  beginKernel();
  p.out.clearPadding();
  u32 row = blockIdx.x;
  if (row >= p.out.rows) return;
  normalise<Variant::first>(p.first, row, [&](float (&v)[8], u32 col) {
    p.out.store<Variant::first::x >= VECTOR>(narrowedToOdd(v), row, col, true);
  });
  if constexpr (Variant::second::x != 0) normalise<Variant::second>(p.second, row, [](float (&)[8], u32) {});
}
