// If OVERLAPPED, the pre-pass prepares only the head of the activations: see plan/order.go. The three producer warps
// that tma_producer.cuh leaves idle prepare the rest during the product, in the order in which it is needed.
//
// A panel is PANEL_SPANS spans of a tile of tokens, and a job is 8 tokens of it. Warps claim jobs from one counter and
// never wait, so any CTA that runs would do all of them: none waits for a CTA that cannot run yet. The pre-pass has
// cleared the counters.
#pragma once
#include "gemm/activations/share.cuh"
#include "gemm/schedule/scheduler.cuh"

constexpr bool OVERLAPPED = Variant::overlapped;
constexpr u32 PANEL_SPANS = 4, JOBS_IN_PANEL = ceilDiv(TOKENS, 8);

INLINE u32 panelsInTile(const Product& p) { return ceilDiv(p.spans, PANEL_SPANS); }
INLINE u32 panelsInHead(const Product& p) { return p.headTiles * ceilDiv(p.headSpans, PANEL_SPANS); }
INLINE u32 allPanels(const Product& p) { return p.allTokenTiles() * panelsInTile(p); }
INLINE u32* jobsClaimed(const Product& p) { return p.overlapCounts; }
INLINE u32* jobsDone(const Product& p, u32 panel) { return p.overlapCounts + 1 + panel; }

INLINE void prepareTheRest(const Product& p) {
  u32 lane = threadIdx.x % 32;
  if (panelsInHead(p) == allPanels(p)) return;
  for_rolled (;;) {
    u32 job = uniform(lane == 0 ? atomicAdd(jobsClaimed(p), 1) : 0), panel = panelsInHead(p) + job / JOBS_IN_PANEL;
    if (panel >= allPanels(p)) return;
    Raster place(p, p.allTokenTiles(), panel, panelsInTile(p));
    u32 token = job % JOBS_IN_PANEL * 8 + lane / 4, row = place.tokenTile % p.tokenTiles * TOKENS + token;
    u32 first = place.step * PANEL_SPANS, end = min(first + PANEL_SPANS, p.spans);
    bool wanted = row < p.x.rows;
    Operand x = p.xOf(place.tokenTile / p.tokenTiles);
    u8* prepared = p.prepared + (u64(place.tokenTile) * p.spans + first) * X_SPAN_BYTES;
    for_rolled (u32 span = first; span < end; span++, prepared += X_SPAN_BYTES) {
      ActivationShare share;
      share.load(x, row, span, wanted);
      share.store<true>(token, wanted, [&](u32 offset, uint4 chunk) { *(uint4*)(prepared + offset) = chunk; });
    }
    __syncwarp();
    if (lane == 0) countOne(jobsDone(p, panel));
  }
}

// How many panels a warp knows to be prepared.
struct PreparedPanels {
  u32 count;

  INLINE void await(const Product& p, const Raster& tile, u32 span) {
    u32 needed = tile.indexOf(span / PANEL_SPANS, panelsInTile(p));
    if (needed < count) return;
    do {  // each lane looks at one panel, so that later calls seldom have to
      u32 panel = count + threadIdx.x % 32;
      bool done = panel < allPanels(p) && acquireCount(jobsDone(p, panel)) == JOBS_IN_PANEL;
      count += __clz(__brev(~__ballot_sync(ALL_LANES, done)));
    } while (needed >= count);
    __syncwarp();
    showGlobalToBulkCopies();
  }
};
