// Reads memory and does nothing with it: the benchmark's yardstick.
#include "common/ptx.cuh"

struct Params {
  const uint4* data[2];
  i64 vectors[2];
};

extern "C" __global__ void __launch_bounds__(256) read(const __grid_constant__ Params p) {
  beginKernel();
  u32 mixed = 0;
  for_unrolled (int i = 0; i < 4; i++) {
    i64 index = (i64(blockIdx.x) * 4 + i) * 256 + threadIdx.x;
    uint4 v = {};
    if (index < p.vectors[0] + p.vectors[1])
      v = *(index < p.vectors[0] ? p.data[0] + index : p.data[1] + index - p.vectors[0]);
    mixed ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (mixed == 0x9E3779B9) __nanosleep(1);  // keeps the loads
}
