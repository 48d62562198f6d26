// Fills the last wave of tiles (stream-K). The stages of the last streamedTiles tiles are laid end to end, and each CTA
// takes an equal run of them, so a tile may be begun by some CTAs and ended by another:
//
//     tiles   |  0        |  1        |  2        |
//     CTAs    | 0      | 1      | 2      | 3      |
//
// A CTA works through its run backwards. So it first hands on the sums of the tile that it only begins, and last
// waits for sums, from CTAs that were started before it: none waits for a CTA that cannot run yet.
#pragma once
#include "gemm/mma/partial_sums.cuh"

// Where a CTA's run begins. The first longRuns runs have one more stage than the others.
INLINE u32 runStart(const Product& p, u32 cta) { return p.runStages * cta + min(cta, p.longRuns); }

// Each warp deals with its like in the other CTA. The pre-pass has cleared the flags.
struct StreamK {
  const Product& p;
  const Consumer& me;

  INLINE u32* flagOf(u32 cta) const { return p.partialFlags + (cta * CONSUMERS + me.index) / 32; }

  INLINE void storePartial(Accumulator& sums) const {
    PartialSums(p, me, blockIdx.x).store(sums);
    __syncwarp();
    if (me.lane == 0) raiseFlag(flagOf(blockIdx.x));
  }

  // Adds the sums of the tile's first `stages` stages, from the nearest CTA on.
  INLINE void fixUp(Accumulator& sums, u32 stages) const {
    u32 tileStart = runStart(p, blockIdx.x) - stages, cta = blockIdx.x;
    #pragma unroll 1
    do {
      awaitFlag(flagOf(--cta));
      PartialSums(p, me, cta).addTo(sums);
    } while (runStart(p, cta) > tileStart);
  }
};
