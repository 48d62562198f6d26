// quant.Gemm in fp32 without tensor cores, for what gemm.cu cannot take: weights with odd strides or alignment,
// odd AWQ groups, and fp32 activations that are not quantized.
//
// A warp owns one row of W and TOKENS rows of X; its lanes share out k.
#include "product.cuh"
#include "reduce.cuh"

constexpr int TOKENS = 8;

template <int FORMAT, int TYPE, int CODE_LAYOUT, int SCALE_LAYOUT>
INLINE float valueOf(const Operand& o, u32 row, u32 k) {
  if constexpr (FORMAT == DENSE) {
    return o.data.get<TYPE>(row, k);
  } else if constexpr (FORMAT == AWQ) {
    u32 group = k / o.group, half = row % 2 * 16, index = row % 8 / 2;
    u32 zeros = raisedNibbles<TYPE>(o.zeros.at<u32>(group, row / 8) >> half, index);
    return widen<TYPE>(decodeAWQ<TYPE>(o.data.at<u32>(k, row / 8) >> half, index, zeros, o.scales.at<u16>(group, row)));
  } else {
    u32 code = decodeCodes(o.codePair<CODE_LAYOUT>(row, k / 2) >> k % 2 * 4).pair[0];
    return widen<BF16>(code) * widen<BF16>(decodeScale<FORMAT>(o.scaleByte<SCALE_LAYOUT>(row, k / BLOCK<FORMAT>)));
  }
}

extern "C" __global__ void __launch_bounds__(256) gemm_plain(const __grid_constant__ Product p) {
  beginKernel();
  u32 lane = threadIdx.x % 32, tokenTiles = ceilDiv(u32(p.x.rows), TOKENS);
  for (u64 item = threadInGrid() / 32; item < u64(p.batches) * tokenTiles * p.w.rows; item += threadsInGrid() / 32) {
    u32 row = item % p.w.rows, first = item / p.w.rows % tokenTiles * TOKENS, batch = item / p.w.rows / tokenTiles;
    Operand x = p.xOf(batch), w = p.wOf(batch);
    float sums[TOKENS] = {};
    for (u32 k = lane; k < w.k; k += 32) {
      float weight = valueOf<W_FORMAT, X_TYPE, W_LAYOUT, W_SCALE_LAYOUT>(w, row, k);
      for_unrolled (int i = 0; i < TOKENS; i++)
        if (first + i < x.rows) sums[i] += weight * valueOf<X_FORMAT, X_TYPE, PLAIN, X_SCALE_LAYOUT>(x, first + i, k);
    }
    float mine = 0;
    for_unrolled (int i = 0; i < TOKENS; i++)
      if (float sum = overWarp(sums[i], Sum{}); lane == i) mine = sum;
    if (u32 token = first + lane; lane < TOKENS && token < x.rows)
      p.outOf(batch).set<OUT_TYPE>(token, row, fmaf(mine, p.factor(), p.biasAt(token, row)));
  }
}
