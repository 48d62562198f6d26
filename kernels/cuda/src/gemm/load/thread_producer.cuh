// Fills the ring of gemm.cu on any card and from any layout: every producer thread copies its share of each stage.
#pragma once
#include "gemm/load/ring.cuh"
#include "gemm/schedule/scheduler.cuh"

INLINE void fetchTiles(const Product& p, const Shared& shared, Scheduler& scheduler, const Tile& first, u32 warp) {
  Cursor at;
  scheduler.forEachFrom(first, [&](const Tile& tile) {
    TileCoord coord(p, tile);
    Operand w = p.wOf(coord.group());
    u32 width = widthOf(tile.assignment);
    const u8* x = coord.prepared(p, tile.firstStage);
    for_rolled (u32 stage = tile.firstStage; stage < tile.endStage; stage++, x += X_STAGE_BYTES, at.advance(p)) {
      u32 xPlace = shared.x + at.buffer * X_STAGE_BYTES;
      Barrier full = shared.full(at.buffer);
      shared.empty(at.buffer).await(at.lap ^ 1);
      if constexpr (BULK_X) {
        // The last warp has the fewest scales to copy.
        if (warp == PRODUCERS / 32 - 1 && elected())
          full.arriveExpecting(xBytesOf(width)), requestPrepared(xPlace, full, x, width);
      } else if constexpr (!RESIDENT) {
        forProducerItems<X_STAGE_BYTES / 16>([&](u32 producer, u32 step) {
          copyAsync<16>(xPlace + 16 * producer + 16 * step, x + 16 * producer + 16 * step, true);
        });
      }
      forParts(coord.firstLine, w, [&](int part, u32 firstRow) {
        Weights::fetch(shared.weights + at.buffer * WEIGHT_STAGE_BYTES, part, w, firstRow, stage * STAGE_SPANS);
      });
      full.arriveAfterCopies();
      if constexpr (GATHERS) full.arrive();
    }
  });
  awaitOwnCopies();
}
