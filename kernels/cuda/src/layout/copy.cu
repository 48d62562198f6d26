// quant.Copy. A thread moves UNIT_BYTES at a time; the launcher has made the run's units the innermost axis.
#include "common/ptx.cuh"

constexpr int UNIT_BYTES = Variant::unitBytes;

struct Axis {
  i64 count, dstStrideBytes, srcStrideBytes;
};

struct Params {
  u8 *dst, *src;
  i64 units, axisCount;
  Axis axes[17];  // innermost first
};

struct alignas(UNIT_BYTES) Unit {
  u8 bytes[UNIT_BYTES];
};

extern "C" __global__ void copy(const __grid_constant__ Params p) {
  beginKernel();
  for (i64 unit = threadInGrid(); unit < p.units; unit += threadsInGrid()) {
    u64 rest = unit;
    i64 dst = 0, src = 0;
    for (int i = 0; i < p.axisCount; i++) {
      u64 index = rest % p.axes[i].count;
      rest /= p.axes[i].count;
      dst += index * p.axes[i].dstStrideBytes;
      src += index * p.axes[i].srcStrideBytes;
    }
    *(Unit*)(p.dst + dst) = *(Unit*)(p.src + src);
  }
}
