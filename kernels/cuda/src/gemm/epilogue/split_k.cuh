// Adds up the parts of a split K in a fixed order.
#pragma once
#include "gemm/mma/accumulator.cuh"

// Where K is split, several warps hold parts of the same quads, and take turns to own them. First the warps of a
// CTA send their parts to the owner among them, then those owners send theirs to the owner in the cluster: shared
// memory is several times faster near than far. An owner adds the others' parts to its own, in order. If ORDERED, its
// own takes its turn among them, so that a sum does not depend on who owns it.
struct SplitK {
  static constexpr bool ORDERED = Variant::OrderedSplitK;
  static constexpr int TURNS = ROW_WARPS * Accumulator::QUADS, PART_BYTES = 32 * 16;
  static constexpr int NEAR_TURN_BYTES = (K_WARPS - 1) * PART_BYTES, FAR_TURN_BYTES = (SPLIT - 1) * PART_BYTES;
  static constexpr int NEAR_BYTES = TURNS * NEAR_TURN_BYTES,
                       BYTES = NEAR_BYTES + ceilDiv(TURNS, SPLIT) * FAR_TURN_BYTES;

  const Consumer& me;
  u32 address, rank;
  Barrier filled;

  INLINE u32 turnOf(int quad) const { return me.rowWarp * Accumulator::QUADS + quad; }
  INLINE u32 nearOwner(int quad) const { return turnOf(quad) / SPLIT % K_WARPS; }
  INLINE u32 farOwner(int quad) const { return turnOf(quad) % SPLIT; }
  INLINE u32 nearPlace(int quad) const { return address + turnOf(quad) * NEAR_TURN_BYTES + 16 * me.lane; }
  INLINE u32 farPlace(int quad) const {
    return address + NEAR_BYTES + turnOf(quad) / SPLIT * FAR_TURN_BYTES + 16 * me.lane;
  }
  static INLINE u32 partOffset(u32 sender, u32 owner) { return (sender - (sender > owner)) * PART_BYTES; }

  template <int OTHERS> static INLINE void collect(Accumulator& sums, int quad, u32 place, u32 owner) {
    float4 own = sums.quad(quad);
    if constexpr (ORDERED)
      for_unrolled (int i = 0; i < 4; i++) sums.at(quad, i) = -0.0f;  // adding that changes nothing
    for_unrolled (u32 part = 0; part <= OTHERS; part++) {
      if (ORDERED && part == owner) sums.addToQuad(quad, own);
      if (int(part) < OTHERS) sums.addToQuad(quad, loadSharedFloats(place + part * PART_BYTES));
    }
  }

  // Calls use(quad) for each quad that this warp owns, once it is complete.
  template <class Use> INLINE void gather(Accumulator& sums, Use use) const {
    if (SPLIT > 1 && me.index == 0) filled.arriveExpecting(ceilDiv(TURNS - rank, SPLIT) * FAR_TURN_BYTES);
    auto mineNear = [&](int quad) { return K_WARPS == 1 || nearOwner(quad) == me.kWarp; };
    if constexpr (K_WARPS > 1) {
      for_unrolled (int quad = 0; quad < Accumulator::QUADS; quad++)
        if (!mineNear(quad))
          storeShared(nearPlace(quad) + partOffset(me.kWarp, nearOwner(quad)), bitsOf(sums.quad(quad)));
      syncSome<CONSUMERS>();
    }
    for_unrolled (int quad = 0; quad < Accumulator::QUADS; quad++) {
      if (!mineNear(quad)) continue;
      collect<K_WARPS - 1>(sums, quad, nearPlace(quad), me.kWarp);
      if constexpr (SPLIT == 1) use(quad);
      else if (u32 owner = farOwner(quad); owner != rank)
        sendToRank(owner, farPlace(quad) + partOffset(rank, owner), bitsOf(sums.quad(quad)), filled);
    }
    if constexpr (SPLIT > 1) {
      filled.await(0);
      for_unrolled (int quad = 0; quad < Accumulator::QUADS; quad++)
        if (mineNear(quad) && farOwner(quad) == rank) collect<SPLIT - 1>(sums, quad, farPlace(quad), rank), use(quad);
    }
  }
};
