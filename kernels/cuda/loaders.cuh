// Fills the ring of gemm.cu on any card and from any layout: every loader thread copies its pieces of each stage.
#pragma once
#include "ring.cuh"
#include "tiles.cuh"

INLINE void loadTiles(const Product& p, const Shared& shared, Tiles& tiles, const Tile& first) {
  Cursor at;
  tiles.forEachFrom(first, [&](const Tile& tile) {
    Corner corner(p, tile.index);
    Operand w = p.wOf(corner.batch);
    const u8* x = corner.staged(p, tile.firstStage);
    for_rolled (u32 stage = tile.firstStage; stage < tile.endStage; stage++, x += X_STAGE_BYTES, at.advance(p)) {
      u32 xPlace = shared.x + at.slot * X_STAGE_BYTES;
      Barrier full = shared.full(at.slot);
      shared.empty(at.slot).await(at.lap ^ 1);
      if constexpr (BULK_X) {
        if (threadIdx.x == 0) full.arriveExpecting(X_STAGE_BYTES), full.copyBulk(xPlace, x, X_STAGE_BYTES);
      } else if constexpr (!RESIDENT) {
        forLoaderItems<X_STAGE_BYTES / 16>([&](u32 loader, u32 step) {
          copyAsync<16>(xPlace + 16 * loader + 16 * step, x + 16 * loader + 16 * step, true);
        });
      }
      Weights::fetch(shared.weights + at.slot * WEIGHT_STAGE_BYTES, w, corner.firstRow, stage * STAGE_SPANS);
      full.arriveAfterCopies();
      if constexpr (GATHERS) full.arrive();
    }
  });
  awaitOwnCopies();
}
