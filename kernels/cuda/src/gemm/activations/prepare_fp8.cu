// The pre-pass of gemm.cu for precision="fp8": see weights/fp8.cuh.
//
// The first CTAs find the largest scale of 32 lines of W each. Each later one prepares a token as E4M3, times the power
// of two that brings its largest value to between 128 and 256.
#include "gemm/activations/share.cuh"
#include "common/reduce.cuh"
#include "gemm/epilogue/lines.cuh"

constexpr int W_SCALE_LAYOUT = Variant::wScaleLayout;
using Params = Product;

INLINE void findRowScales(const Product& p) {
  __shared__ u32 largest[32];
  u32 lane = threadIdx.x % 32, line = blockIdx.x * 32 + lane, mine = 0;
  u32 row = rowOfLine(min(line, p.w.rows - 1), p.w.rows);
  if (threadIdx.x < 32) largest[lane] = 0;
  __syncthreads();
  // Reading the last scale again costs less than a branch between the loads.
  u32 warps = blockDim.x / 32;
  for (u32 first = threadIdx.x / 32; first < p.w.blocks; first += 16 * warps) {
    u32 scales[16];
    for_unrolled (int i = 0; i < 16; i++)
      scales[i] = p.w.scaleByte<W_SCALE_LAYOUT>(row, min(first + i * warps, p.w.blocks - 1));
    for_unrolled (u32 scale : scales) mine = max(mine, scale);
  }
  atomicMax(&largest[lane], mine);
  __syncthreads();
  if (threadIdx.x < 32) p.rowScales[line] = largest[lane];
}

INLINE void prepareToken(const Product& p, u32 row) {
  u32 spansAtOnce = blockDim.x / 4, largest = 0;
  Octet v[4];
  auto read = [&](u32 first) {
    ActivationShare share;
    share.load(p.x, row, first + threadIdx.x / 4, true);
    share.convert(v);
  };
  for_rolled (u32 first = 0; first < p.spans; first += spansAtOnce) {
    read(first);
    for_unrolled (Octet& octet : v)
      for_unrolled (u32 pair : octet.pair) largest = max2(largest, abs2(pair));
  }
  float top = overCTA(float(max(largest >> 16, largest & 0xFFFF) >> 7), Largest{});
  int exponent = max(int(top) - 127, -120);
  if (threadIdx.x == 0) p.tokenFactors[row] = top == 255 ? 0x7FFF : u16(powerOfTwo(exponent - 1));

  // Backwards, since the last spans are still in registers.
  u8* tile = p.prepared + u64(row / TOKENS) * p.spans * X_SPAN_BYTES;
  for_rolled (u32 first = (p.spans - 1) / spansAtOnce * spansAtOnce;; read(first -= spansAtOnce)) {
    for_unrolled (Octet& octet : v) octet = scaled<BF16>(octet, powerOfTwo(7 - exponent));
    uint4 chunks[2];
    for_unrolled (int h = 0; h < 2; h++) {
      auto word = [&](Octet o) {
        return roundToE4M3(widen<BF16>(o.pair[0], h), widen<BF16>(o.pair[1], h), widen<BF16>(o.pair[2], h),
                           widen<BF16>(o.pair[3], h));
      };
      chunks[h] = {word(v[0]), word(v[1]), word(v[2]), word(v[3])};
    }
    tradeWithNeighbour(chunks[0], chunks[1]);
    u32 span = first + threadIdx.x / 4, chunk = ActivationShare::octet() / 2 * 4 + ActivationShare::octet() % 2;
    for_unrolled (int i = 0; i < 2; i++)
      storeIf(span < p.spans, tile + u64(span) * X_SPAN_BYTES + chunkOffset(row % TOKENS, chunk + 2 * i), chunks[i]);
    if (first == 0) return;
  }
}

extern "C" __global__ void __launch_bounds__(256) prepare_fp8(const __grid_constant__ Params p) {
  beginKernel();
  p.clearCounters();
  u32 rowGroups = ceilDiv(u32(p.w.rows), 32);
  if (blockIdx.x < rowGroups) findRowScales(p);
  else prepareToken(p, blockIdx.x - rowGroups);
}
