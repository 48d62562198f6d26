// The arguments of every GEMM kernel, and how a sum of products becomes a result.
#pragma once
#include "matrix.cuh"

struct Product {
  Operand x, w;
  Matrix bias, out;
  const float* global;
  u8* staged;           // the activations, if a pre-pass has staged them
  u16* tokenFactors;    // for FP8, what that pass took out of each token, in bf16
  u8* rowScales;        // and the largest scale of each row of W; both fill whole tiles
  float4* relayedSums;  // see relay.cuh
  u32* relayFlags;
  u32* stagingCounts;  // see stagers.cuh; they follow the flags
  struct {
    i64 x, xScales, w, wScales, out;
  } batchStrideBytes;
  float alpha, beta;
  u32 batches;
  u32 rowTiles, tokenTiles, stages, spans;  // of the whole product, the last as padded to whole stages
  u32 relayedTiles, runStages, longRuns;
  u32 counters;              // the flags and counts together
  u32 headTiles, headSpans;  // what the pre-pass stages
  u32 firstBand, band;       // in tiles of tokens
  u32 slots, prefetchSpans;  // of the ring, and of the weights that a CTA asks L2 for at once

  INLINE Operand xOf(u32 batch) const {
    return x.advanced(batch * batchStrideBytes.x, batch * batchStrideBytes.xScales);
  }
  INLINE Operand wOf(u32 batch) const {
    return w.advanced(batch * batchStrideBytes.w, batch * batchStrideBytes.wScales);
  }

  INLINE Matrix outOf(u32 batch) const {
    Matrix m = out;
    m.data += batch * batchStrideBytes.out;
    return m;
  }

  // By the whole grid of the pre-pass.
  INLINE void clearCounters() const {
    for (i64 i = threadInGrid(); i < counters; i += threadsInGrid()) relayFlags[i] = 0;
  }

  INLINE float factor() const { return alpha * optionalScale(global); }

  // Adding -0 changes nothing.
  INLINE float biasAt(u32 token, u32 row) const { return bias.data ? beta * bias.getAny(token, row) : -0.0f; }
};
