// A product in fp32 without tensor cores, for what gemm.cu cannot take: weights with odd shapes, strides or alignment,
// and fp32 activations that are not quantized.
//
// A warp owns one column of the results, for TOKENS tokens; its lanes share out k.
#include "common/reduce.cuh"
#include "formats/values.cuh"
#include "gemm/epilogue/epilogue.cuh"

using X = Decoder<Variant::xFormat, Variant::xType, PLAIN, Variant::xScaleLayout>;
using W = Decoder<Variant::wFormat, Variant::xType, Variant::wLayout, Variant::wScaleLayout>;
using Params = Product;

extern "C" __global__ void __launch_bounds__(256) gemm_plain(const __grid_constant__ Params p) {
  if constexpr (ROUTED) awaitEarlierKernels();
  beginKernel();
  u32 lane = threadIdx.x % 32, columns = p.out.cols;
  for (u64 item = threadInGrid() / 32; item < u64(p.batches) * p.tokenTiles * columns; item += threadsInGrid() / 32) {
    u32 line = item % columns * LINES_IN_COLUMN, tokenTile = item / columns % p.tokenTiles;
    u32 batch = item / columns / p.tokenTiles;
    int routedTo = ROUTED ? p.routing.expertOf(tokenTile) : 0;
    if (routedTo < 0) continue;
    TokenTile tile{batch, tokenTile, {0, 1}};
    Operand x = p.xOf(batch), w = p.wOf(batch);
    Values<LINES_IN_COLUMN> mine = {};
    for_unrolled (int i = 0; i < LINES_IN_COLUMN; i++) {
      u32 row = routedTo * p.expertRows + rowOfLine(line + i, w.rows);
      float sums[TOKENS] = {};
      for (u32 k = lane; k < w.k; k += 32) {
        float weight = W::valueAt(w, row, routedTo * p.expertK + k);
        for_unrolled (int token = 0; token < TOKENS; token++)
          if (tile.has(p, token)) sums[token] += weight * X::valueAt(x, tile.xRow(p, token), k);
      }
      for_unrolled (int token = 0; token < TOKENS; token++)
        if (float sum = overWarp(sums[token], Sum{}); lane == token) mine.v[i] = sum;
    }
    if (lane < TOKENS && tile.has(p, lane))
      storeColumn(p, batch, routedTo, tile.firstToken() + lane, line, commonFactor(p, routedTo), mine);
  }
}
