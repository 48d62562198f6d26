// If OVERLAPPED, the pre-pass stages only the head of the activations: see order.go. The three loader warps that the
// courier leaves idle stage the rest during the product, in the order in which it is needed.
//
// A chunk is CHUNK_SPANS spans of a tile of tokens, and a job is 8 tokens of it. Warps claim jobs from one counter and
// never wait, so any CTA that runs would do all of them: none waits for a CTA that cannot run yet. The pre-pass has
// cleared the counters.
#pragma once
#include "activation_share.cuh"
#include "tiles.cuh"

constexpr u32 CHUNK_SPANS = 4, JOBS_IN_CHUNK = ceilDiv(TOKENS, 8);

INLINE u32 chunksInTile(const Product& p) { return ceilDiv(p.spans, CHUNK_SPANS); }
INLINE u32 chunksInHead(const Product& p) { return p.headTiles * ceilDiv(p.headSpans, CHUNK_SPANS); }
INLINE u32 allChunks(const Product& p) { return p.tokenTiles * chunksInTile(p); }
INLINE u32* jobsClaimed(const Product& p) { return p.stagingCounts; }
INLINE u32* jobsDone(const Product& p, u32 chunk) { return p.stagingCounts + 1 + chunk; }

INLINE void stageTheRest(const Product& p) {
  u32 lane = threadIdx.x % 32;
  if (chunksInHead(p) == allChunks(p)) return;
  for_rolled (;;) {
    u32 job = uniform(lane == 0 ? atomicAdd(jobsClaimed(p), 1) : 0), chunk = chunksInHead(p) + job / JOBS_IN_CHUNK;
    if (chunk >= allChunks(p)) return;
    InBand place(p, chunk, chunksInTile(p));
    u32 token = job % JOBS_IN_CHUNK * 8 + lane / 4, row = place.tokenTile * TOKENS + token;
    u32 first = place.step * CHUNK_SPANS, end = min(first + CHUNK_SPANS, p.spans);
    bool wanted = row < p.x.rows;
    u8* staged = p.staged + (u64(place.tokenTile) * p.spans + first) * X_SPAN_BYTES;
    for_rolled (u32 span = first; span < end; span++, staged += X_SPAN_BYTES) {
      ActivationShare share;
      share.load(p.x, row, span, wanted);
      share.store<true>(token, wanted, [&](u32 offset, uint4 piece) { *(uint4*)(staged + offset) = piece; });
    }
    __syncwarp();
    if (lane == 0) countOne(jobsDone(p, chunk));
  }
}

// How many chunks a warp knows to be staged.
struct StagedChunks {
  u32 count;

  INLINE void await(const Product& p, const InBand& tile, u32 span) {
    u32 needed = tile.indexOf(span / CHUNK_SPANS, chunksInTile(p));
    if (needed < count) return;
    do {  // each lane looks at one chunk, so that later calls seldom have to
      u32 chunk = count + threadIdx.x % 32;
      bool done = chunk < allChunks(p) && acquireCount(jobsDone(p, chunk)) == JOBS_IN_CHUNK;
      count += __clz(__brev(~__ballot_sync(ALL_LANES, done)));
    } while (needed >= count);
    __syncwarp();
    showGlobalToBulkCopies();
  }
};
