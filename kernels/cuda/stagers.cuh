// If OVERLAPPED, the pre-pass stages only the first headTiles tiles of tokens, and the three loader warps that the
// courier leaves idle stage the others during the product.
//
// A job is JOB_SPANS spans of 8 tokens. Warps claim jobs in order from one counter and never wait, so any CTA that runs
// would do all of them: none waits for a CTA that cannot run yet. The pre-pass has cleared the counters.
#pragma once
#include "activation_share.cuh"
#include "product.cuh"

constexpr u32 JOB_SPANS = 8, JOBS_IN_SPAN = ceilDiv(TOKENS, 8);

INLINE u32 jobsInTile(const Product& p) { return ceilDiv(p.spans, JOB_SPANS) * JOBS_IN_SPAN; }
INLINE u32* jobsClaimed(const Product& p) { return p.stagingCounts; }
INLINE u32* jobsDone(const Product& p, u32 tile) { return p.stagingCounts + 1 + tile; }

INLINE void stageTheRest(const Product& p) {
  u32 lane = threadIdx.x % 32;
  if (p.headTiles == p.tokenTiles) return;
  for_rolled (;;) {
    u32 job = uniform(lane == 0 ? atomicAdd(jobsClaimed(p), 1) : 0), tile = p.headTiles + job / jobsInTile(p);
    if (tile >= p.tokenTiles) return;
    u32 token = job % JOBS_IN_SPAN * 8 + lane / 4, row = tile * TOKENS + token;
    u32 first = job % jobsInTile(p) / JOBS_IN_SPAN * JOB_SPANS, end = min(first + JOB_SPANS, p.spans);
    bool wanted = row < p.x.rows;
    u8* staged = p.staged + (u64(tile) * p.spans + first) * X_SPAN_BYTES;
    for_rolled (u32 span = first; span < end; span++, staged += X_SPAN_BYTES) {
      ActivationShare share;
      share.load(p.x, row, span, wanted);
      share.store<true>(token, wanted, [&](u32 offset, uint4 chunk) { *(uint4*)(staged + offset) = chunk; });
    }
    __syncwarp();
    if (lane == 0) countOne(jobsDone(p, tile));
  }
}

// How many tiles of tokens a warp knows to be staged.
struct StagedTiles {
  u32 count;

  // Each lane looks at one tile, so that later calls seldom have to.
  INLINE void await(const Product& p, u32 tokenTile) {
    if (tokenTile < count) return;
    do {
      u32 tile = count + threadIdx.x % 32;
      bool done = tile < p.tokenTiles && acquireCount(jobsDone(p, tile)) == jobsInTile(p);
      count += __clz(__brev(~__ballot_sync(ALL_LANES, done)));
    } while (tokenTile >= count);
    __syncwarp();
    showGlobalToBulkCopies();
  }
};
