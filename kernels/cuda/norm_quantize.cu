// quant.NormQuantize. A CTA owns a row: it adds up the squares, then reads the row again from the cache.
#include "quantized.cuh"
#include "reduce.cuh"

struct Norm {
  Matrix x, residual, weight, out, sum;
  float epsilon;
};

struct Params {
  Norm first, second;
  Quantized out;
};

// An access of 0 means that the matrix is absent. `use` gets each normalised octet, from every thread.
template <int X, int RESIDUAL, int WEIGHT, int OUT, int SUM, class Use>
INLINE void normalise(const Norm& n, u32 row, Use use) {
  auto read = [&](float (&v)[8], u32 col) {
    Floats<X>::read(v, n.x, row, col);
    if constexpr (RESIDUAL != 0) {
      float residual[8];
      Floats<RESIDUAL>::read(residual, n.residual, row, col);
      UNROLL for (int i = 0; i < 8; i++) v[i] += residual[i];
    }
  };

  float squares = 0;
  _Pragma("unroll 4") for (u32 col = threadIdx.x * 8; col < n.x.cols; col += blockDim.x * 8) {
    float v[8];
    read(v, col);
    UNROLL for (float value : v) squares += value * value;
  }
  float factor = 1.0f / sqrtf(overCTA(squares, Sum{}) / n.x.cols + n.epsilon);

  for (u32 first = 0; first < n.x.cols; first += blockDim.x * 8) {
    u32 col = first + threadIdx.x * 8;
    float v[8], weight[8];
    read(v, col);
    Floats<WEIGHT>::read(weight, n.weight, 0, col);
    if constexpr (SUM != 0) Floats<SUM>::write(n.sum, row, col, v);
    UNROLL for (int i = 0; i < 8; i++) v[i] = X >= VECTOR || col + i < n.x.cols ? v[i] * factor * weight[i] : 0.0f;
    if constexpr (OUT != 0) Floats<OUT>::write(n.out, row, col, v);
    use(v, col);
  }
}

extern "C" __global__ void __launch_bounds__(512) norm_quantize(const __grid_constant__ Params p) {
  beginKernel();
  p.out.clearPadding();
  u32 row = blockIdx.x;
  if (row >= p.out.rows) return;
  normalise<FIRST_X, FIRST_RESIDUAL, FIRST_WEIGHT, FIRST_OUT, FIRST_SUM>(p.first, row, [&](float (&v)[8], u32 col) {
    p.out.store<FIRST_X >= VECTOR>(col < p.out.k ? narrowedToOdd(v) : Octet{}, row, col, true);
  });
  if constexpr (SECOND_X != 0)
    normalise<SECOND_X, SECOND_RESIDUAL, SECOND_WEIGHT, SECOND_OUT, SECOND_SUM>(p.second, row, [](float (&)[8], u32) {});
}
