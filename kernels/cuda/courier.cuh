// Fills the ring of gemm.cu if MAPPED: one warp has the tensor memory accelerator copy each stage. While wgmma runs at
// its full rate, the instructions of loaders.cuh take time from it.
#pragma once
#include "outbox.cuh"
#include "stagers.cuh"

struct Maps {
  WeightMaps w;
  TensorMap out;

  INLINE void prefetch() const {
    w.codes.prefetch(), w.scales.prefetch();
    if constexpr (W_FORMAT == AWQ) w.zeros.prefetch();
    if constexpr (BOX_TOKENS > 0) out.prefetch();
  }
};

// The whole warp calls it.
INLINE void deliverTiles(const Product& p, const Maps& maps, const Shared& shared, Tiles& tiles, const Tile& first) {
  Cursor at;
  Outbox outbox;
  StagedChunks staged{chunksInHead(p)};
  auto acquire = [&] {
    shared.empty(at.slot).await(at.lap ^ 1);
    if constexpr (BOX_TOKENS > 0) outbox.send(maps.out, shared, at.slot);
  };
  tiles.forEachFrom(first, [&](const Tile& tile) {
    Corner corner(p, tile.index);
    InBand place(p, tile.index, p.rowTiles);
    const u8* x = corner.staged(p, tile.firstStage);
    for_rolled (u32 stage = tile.firstStage; stage < tile.endStage; stage++, x += X_STAGE_BYTES, at.advance(p)) {
      if constexpr (OVERLAPPED) staged.await(p, place, stage);
      acquire();
      if (!elected()) continue;
      Barrier full = shared.full(at.slot);
      full.arriveExpecting(Weights::STAGE_BYTES + X_STAGE_BYTES);
      Weights::request(shared.weights + at.slot * WEIGHT_STAGE_BYTES, full, maps.w, corner.firstRow, stage, p.w.group);
      if constexpr (BOX_TOKENS > 0) awaitOwnBoxes();
      full.copyBulk(shared.x + at.slot * X_STAGE_BYTES, x, X_STAGE_BYTES);
    }
    if (tile.endStage < p.stages) return;
    if constexpr (BOX_TOKENS > 0)
      for_rolled (u32 token = 0; token < TOKENS; token += BOX_TOKENS, at.advance(p)) {
        acquire();
        outbox.lend(shared, at.slot, corner.firstToken() + token, corner.firstRow);
      }
  });
  for_rolled (; outbox.lent; at.advance(p)) acquire();
  awaitOwnBoxes();
}
