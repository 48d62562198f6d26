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

// Work runs through a band of token tiles before its next step, to further rows or further k, so that the tiles in
// flight share their operands in L2. The first band is as narrow as one wave allows, to have less to stage for it.
struct InBand {
  u32 first, width, step, tokenTile;  // the first two are the band's

  INLINE InBand(const Product& p, u32 index, u32 steps) {
    bool later = index >= p.firstBand * steps;
    first = later ? p.firstBand + (index - p.firstBand * steps) / (p.band * steps) * p.band : 0;
    width = min(later ? p.band : p.firstBand, p.tokenTiles - first);
    index -= first * steps;
    step = index / width, tokenTile = first + index % width;
  }

  // The index of another step for the same tokens.
  INLINE u32 indexOf(u32 step, u32 steps) const { return first * steps + step * width + tokenTile - first; }
};

// Where a tile lies in the product.
struct Corner {
  u32 batch = blockIdx.z, firstRow = blockIdx.y * ROWS, tokenTile = blockIdx.x / SPLIT;

  INLINE Corner(const Product& p, u32 index) {
    if constexpr (!PERSISTENT) return;
    batch = index / (p.rowTiles * p.tokenTiles);
    InBand place(p, index % (p.rowTiles * p.tokenTiles), p.rowTiles);
    firstRow = place.step * ROWS, tokenTile = place.tokenTile;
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
