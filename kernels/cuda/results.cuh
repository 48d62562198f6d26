// The end of gemm.cu: adds up the parts of a split K in a fixed order, and stores the results.
#pragma once
#include WEIGHTS_HEADER
#include "accumulator.cuh"

// Stores a lane's quads. QUAD_STORES says that a quad is one aligned vector of the output, and that any bias is the
// same for every token and of BIAS_TYPE.
struct QuadWriter {
  static constexpr int BYTES = OUT_TYPE == F32 ? 4 : 2;

  const Product& p;
  Matrix out;
  u32 token, row;  // of the lane's first quad
  int tokensLeft;
  u8* place;
  u64 tokenBytes;
  float factor, bias[4] = {-0.0f, -0.0f, -0.0f, -0.0f};

  INLINE QuadWriter(const Product& p, const Worker& me, u32 batch, u32 firstToken, u32 firstRow, float factor)
      : p(p), out(p.outOf(batch)), factor(factor) {
    token = firstToken + Accumulator::firstToken(me), row = firstRow + Weights::quadRow(me);
    tokensLeft = row < p.w.rows ? min(firstToken + TOKENS, p.x.rows) - token : 0;
    place = out.data + (token * out.rowStride + row) * BYTES;
    tokenBytes = out.rowStride * BYTES;
    // Hoisted out of the loop over tiles, the offsets of all quads would spill.
    if constexpr (PERSISTENT) tokenBytes = u64(kept(tokenBytes >> 32)) << 32 | kept(tokenBytes);
    if constexpr (QUAD_STORES && BIAS_TYPE != 0)
      if (row < p.w.rows)
        for_unrolled (int i = 0; i < 4; i++) bias[i] = p.beta * p.bias.get<BIAS_TYPE>(0, row + i);
  }

  INLINE void write(int quad, float4 sums) const {
    float v[4] = {sums.x, sums.y, sums.z, sums.w};
    int further = Accumulator::tokenStep(quad);
    if constexpr (QUAD_STORES) {
      for_unrolled (int i = 0; i < 4; i++) v[i] = fmaf(v[i], factor, bias[i]);
      u8* target = place + u32(further) * tokenBytes;
      if constexpr (OUT_TYPE == F32) storeIf(further < tokensLeft, target, bitsOf({v[0], v[1], v[2], v[3]}));
      else
        storeIf(further < tokensLeft, target, uint2{roundPair<OUT_TYPE>(v[0], v[1]), roundPair<OUT_TYPE>(v[2], v[3])});
    } else if (further < tokensLeft) {
      for_rolled (u32 n = row; n < min(row + 4, p.w.rows); n++) {
        out.set<OUT_TYPE>(token + further, n, fmaf(v[0], factor, p.biasAt(token + further, n)));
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
