// quant.QuantizeNVFP4. A thread owns a block. To find the global scale, a first launch (MEASURE) leaves each CTA's
// largest magnitude in `maxima`.
#include "common/matrix.cuh"
#include "common/reduce.cuh"
#include "quantize/grids.cuh"

constexpr int X_ACCESS = Variant::xAccess;
constexpr bool MEASURE = Variant::measure;

struct Params {
  Matrix x;
  uint2* codes;
  u8* scales;
  float *global, *maxima;
  i64 blocks, maximaCount;
};

INLINE void quantizeBlock(const Params& p, i64 block, float (&v)[2][8], float global) {
  u32 largest = 0;
  for_unrolled (auto& octet : v)
    for_unrolled (float value : octet) largest = max(largest, __float_as_uint(fabsf(value)));
  u32 scale = nvScale(__uint_as_float(largest), global), words[2] = {};
  if (scale != E4M3_NAN) {
    float step = widen<BF16>(decodeE4M3(scale)) * global;
    for_unrolled (int i = 0; i < 2; i++) {
      for_unrolled (float& value : v[i]) value = value == 0 ? 0.0f : value / step;
      words[i] = encodeCodes(narrowedToOdd(v[i]), powerOfTwo(0));
    }
  }
  p.codes[block] = {words[0], words[1]};
  p.scales[block] = scale;
}

INLINE float globalScale(const Params& p) {
  if (!p.maxima) return *p.global;
  float largest = 0;
  for (int i = threadIdx.x; i < p.maximaCount; i += blockDim.x) largest = fmaxf(largest, p.maxima[i]);
  float global = overCTA(largest, Largest{}) / 2688.0f;
  if (global == 0) global = 1;
  if (threadInGrid() == 0) *p.global = global;
  return global;
}

extern "C" __global__ void __launch_bounds__(256) quantize_nvfp4(const __grid_constant__ Params p) {
  beginKernel();
  float largest = 0, global = MEASURE ? 0 : globalScale(p);
  u32 blocksInRow = p.x.cols / 16;
  for (u64 block = threadInGrid(); block < p.blocks; block += threadsInGrid()) {
    float v[2][8];
    for_unrolled (int i = 0; i < 2; i++)
      Floats<X_ACCESS>::read(v[i], p.x, block / blocksInRow, block % blocksInRow * 16 + 8 * i);
    if constexpr (MEASURE) {
      for_unrolled (auto& octet : v)
        for_unrolled (float value : octet)
          if (finite(value)) largest = fmaxf(largest, fabsf(value));
    } else {
      quantizeBlock(p, block, v, global);
    }
  }
  if constexpr (MEASURE) {
    largest = overCTA(largest, Largest{});
    if (threadIdx.x == 0) p.maxima[blockIdx.x] = largest;
  }
}
