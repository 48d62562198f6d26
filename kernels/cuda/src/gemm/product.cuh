// The arguments of every GEMM kernel. product.go fills them.
#pragma once
#include "common/activation.cuh"
#include "experts/routing.cuh"

// A group is a batch or an expert. The operands and results are described as those of the first one.
struct Product {
  Operand x, w;
  Matrix bias, out;
  const float* global;
  u8* prepared;         // the activations, if a pre-pass has prepared them
  u16* tokenFactors;    // for FP8, what that pass took out of each token, in bf16
  u8* rowScales;        // and the largest scale of each row of W; both fill whole tiles
  float4* partialSums;  // see partial_sums.cuh
  u32* partialFlags;
  u32* overlapCounts;  // see overlap.cuh; they follow the flags
  struct {
    i64 x, xScales, w, wScales, out, wZeros, bias, global;
  } groupStrideBytes;
  float alpha, beta;
  u32 batches;
  u32 rowTiles, tokenTiles, stages, spans;  // of the whole product, the last as padded to whole stages
  u32 streamedTiles, runStages, longRuns;
  u32 counters;                       // the flags and counts together
  u32 headTiles, headSpans;           // what the pre-pass prepares, of allTokenTiles
  u32 firstRasterGroup, rasterGroup;  // in tiles of tokens
  u32 buffers, prefetchSpans;         // of the ring, and of the weights that a CTA asks L2 for at once
  u32 globalRun, globals;             // runs of rows of W take turns among this many global scales
  i64 globalStride;
  Gate gate;

  Routing routing;
  SortedSlots sorted;
  u32 slotsInXRow;          // that read the same row of X; 0 if its rows are sorted already
  u32 expertRows, expertK;  // from one group to the next in the stack

  // Batch after batch, as they lie in `prepared`.
  INLINE u32 allTokenTiles() const { return batches * tokenTiles; }
  INLINE Operand xOf(u32 batch) const {
    return x.advanced(batch * groupStrideBytes.x, batch * groupStrideBytes.xScales, 0);
  }
  INLINE Operand wOf(u32 group) const {
    return w.advanced(group * groupStrideBytes.w, group * groupStrideBytes.wScales, group * groupStrideBytes.wZeros);
  }
  INLINE Matrix outOf(u32 batch) const { return out.advanced(batch * groupStrideBytes.out); }
  INLINE Matrix biasOf(u32 expert) const { return bias.advanced(expert * groupStrideBytes.bias); }
  INLINE const float* globalsOf(u32 expert) const {
    return (const float*)((const u8*)global + expert * groupStrideBytes.global);
  }

  // By the whole grid of the pre-pass.
  INLINE void clearCounters() const {
    for (i64 i = threadInGrid(); i < counters; i += threadsInGrid()) partialFlags[i] = 0;
  }
};
