// The end of gemm.cu: adds up the parts of a split K in a fixed order, and stores the results.
#pragma once
#include "accumulator.cuh"
#include "product.cuh"

// Stores a quad: four consecutive rows of one token. QUAD_STORES says that a quad is one aligned vector of the
// output, and that the bias is the same for every token.
struct QuadWriter {
  const Product& p;
  Matrix out;
  u32 row;
  float factor, bias[4];

  INLINE QuadWriter(const Product& p, u32 batch, u32 row, float factor) : p(p), out(p.outOf(batch)), row(row), factor(factor) {
    if constexpr (QUAD_STORES) UNROLL for (int i = 0; i < 4; i++) bias[i] = row < p.w.rows ? p.biasAt(0, row + i) : 0.0f;
  }

  INLINE void write(u32 token, float4 sums) const {
    if (token >= p.x.rows || row >= p.w.rows) return;
    float v[4] = {sums.x, sums.y, sums.z, sums.w};
    if constexpr (QUAD_STORES) {
      UNROLL for (int i = 0; i < 4; i++) v[i] = fmaf(v[i], factor, bias[i]);
      if constexpr (OUT_TYPE == F32) *(float4*)(out.rowOf<float>(token) + row) = {v[0], v[1], v[2], v[3]};
      else *(uint2*)(out.rowOf<u16>(token) + row) = {roundPair<OUT_TYPE>(v[0], v[1]), roundPair<OUT_TYPE>(v[2], v[3])};
    } else {
      _Pragma("unroll 1") for (u32 n = row; n < min(row + 4, p.w.rows); n++) {
        out.set<OUT_TYPE>(token, n, fmaf(v[0], factor, p.biasAt(token, n)));
        v[0] = v[1], v[1] = v[2], v[2] = v[3];
      }
    }
  }
};

// Each CTA of a cluster owns a run of the tile's quads. Every warp sends its sums to their owner's inbox,
// [part of K][token][quad], and the owner adds the parts in order.
struct Inbox {
  static constexpr int PARTS = SPLIT * K_WARPS, QUADS = ceilDiv(ROWS / 4, SPLIT);
  // An odd number of quads keeps the four tokens that 8 lanes store apart in the banks.
  static constexpr int TOKEN_BYTES = 16 * (QUADS | 1), PART_BYTES = TOKENS * TOKEN_BYTES;
  static constexpr int BYTES = PARTS > 1 ? PARTS * PART_BYTES : 0;

  u32 address;
  Barrier filled;
  u32 rank, tokens;  // those of the tile that exist

  INLINE int ownQuads() const { return max(min(QUADS, ROWS / 4 - int(rank) * QUADS), 0); }

  INLINE void send(const Worker& me, const Accumulator& sums) const {
    u32 quad = 8 * me.rowWarp + me.g, barrier = filled.address;
    u32 place = address + (rank * K_WARPS + me.kWarp) * PART_BYTES + quad % QUADS * 16;
    if constexpr (SPLIT > 1) {
      place = addressInRank(place, quad / QUADS), barrier = addressInRank(barrier, quad / QUADS);
      if (me.index == 0) filled.arriveExpecting(PARTS * tokens * ownQuads() * 16);
    }
    sums.forTokens(me, [&](u32 token, float4 v) {
      uint4 bits = bitsOf(Weights::inRowOrder(me, v));
      if (token >= tokens) return;
      if constexpr (SPLIT > 1) sendToRank(place + token * TOKEN_BYTES, bits, barrier);
      else storeShared(place + token * TOKEN_BYTES, bits);
    });
  }

  // Calls visit(token, row, sums) for this thread's quads.
  template <class Visit> INLINE void receive(const Worker& me, Visit visit) const {
    if constexpr (SPLIT > 1) filled.await(0);
    else syncSome<WORKERS>();
    for (u32 item = me.index; item < tokens * QUADS; item += WORKERS) {
      u32 token = item / QUADS, quad = item % QUADS, place = address + token * TOKEN_BYTES + quad * 16;
      if (quad >= ownQuads()) continue;
      float4 sum = loadSharedFloats(place);
      UNROLL for (int part = 1; part < PARTS; part++) {
        float4 v = loadSharedFloats(place + part * PART_BYTES);
        sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w};
      }
      visit(token, 4 * (rank * QUADS + quad), sum);
    }
  }
};
