// Fills the ring of gemm.cu if USES_TMA: one warp has the tensor memory accelerator copy each stage. While wgmma runs
// at its full rate, the instructions of thread_producer.cuh take time from it.
#pragma once
#include "gemm/epilogue/tma_store.cuh"
#include "gemm/activations/overlap.cuh"

constexpr bool DIRECT_X = Variant::directX;  // no pre-pass has run

struct Maps {
  WeightMaps w;
  TensorMap x, out;

  INLINE void prefetch() const {
    w.codes.prefetch(), w.scales.prefetch();
    if constexpr (Weights::HAS_ZEROS) w.zeros.prefetch();
    if constexpr (DIRECT_X) x.prefetch();
    if constexpr (BOX_TOKENS > 0) out.prefetch();
  }
};

// The whole warp calls it.
INLINE void requestTiles(const Product& p, const Maps& maps, const Shared& shared, Scheduler& scheduler,
                         const Tile& first) {
  Cursor at;
  TMAStore results;
  PreparedPanels prepared{panelsInHead(p)};
  auto acquire = [&] {
    shared.empty(at.buffer).await(at.lap ^ 1);
    if constexpr (BOX_TOKENS > 0) results.send(maps.out, shared, at.buffer);
  };
  scheduler.forEachFrom(first, [&](const Tile& tile) {
    TileCoord coord(p, tile);
    Raster place(p, p.allTokenTiles(), tile.index, p.rowTiles);
    u32 width = widthOf(tile.assignment);
    const u8* x = coord.prepared(p, tile.firstStage);
    for_rolled (u32 stage = tile.firstStage; stage < tile.endStage; stage++, x += X_STAGE_BYTES, at.advance(p)) {
      if constexpr (OVERLAPPED) prepared.await(p, place, stage);
      acquire();
      if (!elected()) continue;
      Barrier full = shared.full(at.buffer);
      full.arriveExpecting(Weights::COPIED_BYTES + xBytesOf(width));
      forParts(coord.firstLine, p.w, [&](int part, u32 firstRow) {  // the maps cover all groups
        Weights::request(shared.weights + at.buffer * WEIGHT_STAGE_BYTES, part, full, maps.w,
                         coord.group() * p.expertRows + firstRow, coord.expert() * (p.expertK / SPAN) + stage,
                         p.w.group);
      });
      if constexpr (BOX_TOKENS > 0) awaitOwnBoxes();
      u32 xPlace = shared.x + at.buffer * X_STAGE_BYTES;
      if constexpr (!DIRECT_X) requestPrepared(xPlace, full, x, width);
      else
        for_rolled (u32 token = 0; token < width; token += WIDTH_STEP)
          for_unrolled (u32 half = 0; half < 2; half++)
            maps.x.load(xPlace + half * X_HALF_BYTES + 128 * token, full, 32 * (2 * stage + half),
                        coord.firstToken() + token);
    }
    if (tile.endStage < p.stages) return;
    if constexpr (BOX_TOKENS > 0)
      for_rolled (u32 token = 0; token < width; token += BOX_TOKENS, at.advance(p)) {
        acquire();
        results.lend(shared, at.buffer, coord.batch * p.x.rows + coord.firstToken() + token, coord.firstLine);
      }
  });
  for_rolled (; results.lent; at.advance(p)) acquire();
  awaitOwnBoxes();
}
