// The consumers of gemm.cu store their own results.
#pragma once
#include WEIGHTS_HEADER
#include "gemm/schedule/scheduler.cuh"

// The sums of four consecutive lines, from Weights::quadLine on. The whole warp calls it.
INLINE Values<4> quadInLines(Accumulator& sums, const Consumer& me, int quad) {
  float4 v = Weights::inOrder(me, Accumulator::inLines(me, sums.quad(quad)));
  return {v.x, v.y, v.z, v.w};
}

struct QuadWriter {
  const Product& p;
  u32 batch, expert, token, line;  // the last two of the lane's first quad
  int tokensLeft;
  u8* place;
  u64 tokenBytes;
  float factor;
  Epilogue<4> epilogue;

  INLINE QuadWriter(const Product& p, const Consumer& me, const TileCoord& coord, float factor)
      : p(p),
        batch(coord.batch),
        expert(coord.expert()),
        token(coord.firstToken() + Accumulator::firstToken(me)),
        line(coord.firstLine + Weights::quadLine(me)),
        factor(factor),
        epilogue(p, expert, VECTOR_STORES ? line : ~0u, factor) {
    tokensLeft = line < p.w.rows ? coord.endToken(p) - token : 0;
    place = p.outOf(batch).data + (token * p.out.rowStride + line / LINES_IN_COLUMN) * RESULT_BYTES;
    tokenBytes = p.out.rowStride * RESULT_BYTES;
    // Hoisted out of the loop over tiles, the offsets of all quads would spill.
    if constexpr (PERSISTENT) tokenBytes = u64(kept(tokenBytes >> 32)) << 32 | kept(tokenBytes);
  }

  INLINE void write(int quad, Values<4> sums) const {
    int further = Accumulator::tokenStep(quad);
    if constexpr (VECTOR_STORES) {
      float weight = WEIGHTED && further < tokensLeft ? weightOfToken(p, token + further) : 1;
      storeIf(further < tokensLeft, place + u32(further) * tokenBytes, epilogue(sums, weight));
    } else if (further < tokensLeft) {
      for_rolled (u32 at = line; at < min(line + 4, p.w.rows); at += LINES_IN_COLUMN) {
        Values<LINES_IN_COLUMN> column;
        for_unrolled (int i = 0; i < LINES_IN_COLUMN; i++) column.v[i] = sums.v[i];
        storeColumn(p, batch, expert, token + further, at, factor, column);
        for_unrolled (int i = LINES_IN_COLUMN; i < 4; i++) sums.v[i - LINES_IN_COLUMN] = sums.v[i];
      }
    }
  }
};
