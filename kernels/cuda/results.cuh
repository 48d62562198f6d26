// The end of gemm.cu: adds up the parts of a split K in a fixed order, and stores the results.
#pragma once
#include WEIGHTS_HEADER
#include "accumulator.cuh"

INLINE uint2 joined(u32 a, u32 b) { return {a, b}; }
INLINE uint4 joined(uint2 a, uint2 b) { return {a.x, a.y, b.x, b.y}; }

// Turns sums into results, for COUNT rows of W from `row` on.
template <int COUNT> struct Scaling {
  float factor, bias[COUNT];

  INLINE Scaling(const Product& p, u32 row, float factor) : factor(factor * Weights::FACTOR) {
    for_unrolled (float& value : bias) value = -0.0f;
    if constexpr (QUAD_STORES && BIAS_TYPE != 0)
      if (row < p.w.rows)
        for_unrolled (int i = 0; i < COUNT; i++) bias[i] = p.beta * p.bias.get<BIAS_TYPE>(0, row + i);
  }

  // Both return the bits to store.
  INLINE auto operator()(float first, float second, int i = 0) const {
    first = fmaf(first, factor, bias[i]), second = fmaf(second, factor, bias[i + 1]);
    if constexpr (OUT_TYPE == F32) return uint2{__float_as_uint(first), __float_as_uint(second)};
    else return roundPair<OUT_TYPE>(first, second);
  }
  INLINE auto operator()(float4 v) const { return joined((*this)(v.x, v.y), (*this)(v.z, v.w, 2)); }
};

constexpr int RESULT_BYTES = OUT_TYPE == F32 ? 4 : 2;

// The sums of four consecutive rows, from Weights::quadRow on. The whole warp calls it.
INLINE float4 quadInRows(Accumulator& sums, const Worker& me, int quad) {
  return Weights::inOrder(me, Accumulator::inRows(me, sums.quad(quad)));
}

// Stores a lane's quads. QUAD_STORES says that a quad is one aligned vector of the output, and that any bias is the
// same for every token and of BIAS_TYPE.
struct QuadWriter {
  const Product& p;
  Matrix out;
  u32 token, row;  // of the lane's first quad
  int tokensLeft;
  u8* place;
  u64 tokenBytes;
  Scaling<4> scaling;

  INLINE QuadWriter(const Product& p, const Worker& me, u32 batch, u32 firstToken, u32 firstRow, float factor)
      : p(p),
        out(p.outOf(batch)),
        token(firstToken + Accumulator::firstToken(me)),
        row(firstRow + Weights::quadRow(me)),
        scaling(p, row, factor) {
    tokensLeft = row < p.w.rows ? min(firstToken + TOKENS, p.x.rows) - token : 0;
    place = out.data + (token * out.rowStride + row) * RESULT_BYTES;
    tokenBytes = out.rowStride * RESULT_BYTES;
    // Hoisted out of the loop over tiles, the offsets of all quads would spill.
    if constexpr (PERSISTENT) tokenBytes = u64(kept(tokenBytes >> 32)) << 32 | kept(tokenBytes);
  }

  INLINE void write(int quad, float4 sums) const {
    int further = Accumulator::tokenStep(quad);
    if constexpr (QUAD_STORES) {
      storeIf(further < tokensLeft, place + u32(further) * tokenBytes, scaling(sums));
    } else if (further < tokensLeft) {
      float v[4] = {sums.x, sums.y, sums.z, sums.w};
      for_rolled (u32 n = row; n < min(row + 4, p.w.rows); n++) {
        out.set<OUT_TYPE>(token + further, n, fmaf(v[0], scaling.factor, p.biasAt(token + further, n)));
        v[0] = v[1], v[1] = v[2], v[2] = v[3];
      }
    }
  }
};

// Where K is split, several warps hold parts of the same quads, and take turns to own them. First the warps of a
// CTA send their parts to the owner among them, then those owners send theirs to the owner in the cluster: shared
// memory is several times faster near than far. An owner adds the others' parts to its own, in order.
struct Inbox {
  static constexpr int TURNS = ROW_WARPS * Accumulator::QUADS, LETTER_BYTES = 32 * 16;
  static constexpr int NEAR_TURN_BYTES = (K_WARPS - 1) * LETTER_BYTES, FAR_TURN_BYTES = (SPLIT - 1) * LETTER_BYTES;
  static constexpr int NEAR_BYTES = TURNS * NEAR_TURN_BYTES,
                       BYTES = NEAR_BYTES + ceilDiv(TURNS, SPLIT) * FAR_TURN_BYTES;

  const Worker& me;
  u32 address, rank;
  Barrier filled;

  INLINE u32 turnOf(int quad) const { return me.rowWarp * Accumulator::QUADS + quad; }
  INLINE u32 nearOwner(int quad) const { return turnOf(quad) / SPLIT % K_WARPS; }
  INLINE u32 farOwner(int quad) const { return turnOf(quad) % SPLIT; }
  INLINE u32 nearPlace(int quad) const { return address + turnOf(quad) * NEAR_TURN_BYTES + 16 * me.lane; }
  INLINE u32 farPlace(int quad) const {
    return address + NEAR_BYTES + turnOf(quad) / SPLIT * FAR_TURN_BYTES + 16 * me.lane;
  }
  static INLINE u32 letterOffset(u32 sender, u32 owner) { return (sender - (sender > owner)) * LETTER_BYTES; }

  template <int LETTERS> static INLINE void collect(Accumulator& sums, int quad, u32 place) {
    for_unrolled (int letter = 0; letter < LETTERS; letter++)
      sums.addToQuad(quad, loadSharedFloats(place + letter * LETTER_BYTES));
  }

  // Calls use(quad) for each quad that this warp owns, once it is complete.
  template <class Use> INLINE void gather(Accumulator& sums, Use use) const {
    if (SPLIT > 1 && me.index == 0) filled.arriveExpecting(ceilDiv(TURNS - rank, SPLIT) * FAR_TURN_BYTES);
    auto mineNear = [&](int quad) { return K_WARPS == 1 || nearOwner(quad) == me.kWarp; };
    if constexpr (K_WARPS > 1) {
      for_unrolled (int quad = 0; quad < Accumulator::QUADS; quad++)
        if (!mineNear(quad))
          storeShared(nearPlace(quad) + letterOffset(me.kWarp, nearOwner(quad)), bitsOf(sums.quad(quad)));
      syncSome<WORKERS>();
    }
    for_unrolled (int quad = 0; quad < Accumulator::QUADS; quad++) {
      if (!mineNear(quad)) continue;
      collect<K_WARPS - 1>(sums, quad, nearPlace(quad));
      if constexpr (SPLIT == 1) use(quad);
      else if (u32 owner = farOwner(quad); owner != rank)
        sendToRank(owner, farPlace(quad) + letterOffset(rank, owner), bitsOf(sums.quad(quad)), filled);
    }
    if constexpr (SPLIT > 1) {
      filled.await(0);
      for_unrolled (int quad = 0; quad < Accumulator::QUADS; quad++)
        if (mineNear(quad) && farOwner(quad) == rank) collect<SPLIT - 1>(sums, quad, farPlace(quad)), use(quad);
    }
  }
};
