// Which tiles a CTA of gemm.cu works on, and which of their stages.
#pragma once
#include "relay.cuh"

// A tile's number, and the stages of it that are this CTA's.
struct Tile {
  u32 index, firstStage, endStage;

  INLINE u32 firstSpan() const { return firstStage * STAGE_SPANS; }
  INLINE u32 spans() const { return (endStage - firstStage) * STAGE_SPANS; }
};

INLINE u32 rankInCluster() { return blockIdx.x % SPLIT; }

// Where a tile lies in the product.
struct Corner {
  u32 batch = blockIdx.z, firstRow = blockIdx.y * ROWS, tokenTile = blockIdx.x / SPLIT;

  INLINE Corner(const Product& p, u32 index) {
    if constexpr (!PERSISTENT) return;
    // Tiles run through a band of tokens before the next rows, so that those in flight share their operands in L2.
    // The first band is as narrow as one wave allows, since the product has to wait until it is staged.
    batch = index / (p.rowTiles * p.tokenTiles), index %= p.rowTiles * p.tokenTiles;
    u32 first = p.firstBand * p.rowTiles;
    u32 band = index < first ? 0 : p.firstBand + (index - first) / (p.band * p.rowTiles) * p.band;
    u32 width = min(index < first ? p.firstBand : p.band, p.tokenTiles - band);
    index -= band * p.rowTiles;
    firstRow = index / width * ROWS, tokenTile = band + index % width;
  }

  INLINE u32 firstToken() const { return tokenTile * TOKENS; }

  INLINE const u8* staged(const Product& p, u32 stage) const {
    return p.staged + (u64(batch * p.tokenTiles + tokenTile) * p.stages + stage) * (STAGE_SPANS * X_SPAN_BYTES);
  }
};

// Yields a CTA's whole tiles, then its relayed run, in which CTAs drift too far apart to share operands in L2.
// Every CTA has at least one tile.
struct Tiles {
  const Product& p;
  u32 whole = blockIdx.x, runFirst = RELAY ? runStart(p, blockIdx.x) : 0,
      runEnd = RELAY ? runStart(p, blockIdx.x + 1) : 0;

  INLINE u32 wholeTiles() const { return p.batches * p.rowTiles * p.tokenTiles - (RELAY ? p.relayedTiles : 0); }
  INLINE bool done() const { return !PERSISTENT || (runEnd == runFirst && whole >= wholeTiles()); }

  // Visits `tile`, which next has yielded, and those after it.
  template <class Visit> INLINE void forEachFrom(Tile tile, Visit visit) {
    for (;; tile = next()) {
      visit(tile);
      if (done()) return;
    }
  }

  INLINE Tile next() {
    if constexpr (!PERSISTENT) return {0, rankInCluster() * p.stages / SPLIT, (rankInCluster() + 1) * p.stages / SPLIT};
    if (!RELAY || whole < wholeTiles()) return {(whole += gridDim.x) - gridDim.x, 0, p.stages};
    u32 relayed = uniform((runEnd - 1) / p.stages), tileStart = relayed * p.stages, end = runEnd;
    runEnd = max(runFirst, tileStart);
    return {wholeTiles() + relayed, runEnd - tileStart, end - tileStart};
  }
};
