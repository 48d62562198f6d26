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
    batch = index / (p.rowTiles * p.tokenTiles), index %= p.rowTiles * p.tokenTiles;
    constexpr u32 BAND = TOKENS > 128 ? 4 : 8;
    u32 band = index / (BAND * p.rowTiles) * BAND, width = min(BAND, p.tokenTiles - band);
    index -= band * p.rowTiles;
    firstRow = index / width * ROWS, tokenTile = band + index % width;
  }

  INLINE u32 firstToken() const { return tokenTile * TOKENS; }
};

// Yields a CTA's whole tiles, then its relayed run, in which CTAs drift too far apart to share operands in L2.
// Every CTA has at least one tile.
struct Tiles {
  const Product& p;
  u32 whole = blockIdx.x, runFirst = RELAY ? runStart(p, blockIdx.x) : 0,
      runEnd = RELAY ? runStart(p, blockIdx.x + 1) : 0;

  INLINE u32 wholeTiles() const { return p.batches * p.rowTiles * p.tokenTiles - (RELAY ? p.relayedTiles : 0); }
  INLINE bool done() const { return !PERSISTENT || (runEnd == runFirst && whole >= wholeTiles()); }

  INLINE Tile next() {
    if constexpr (!PERSISTENT) return {0, rankInCluster() * p.stages / SPLIT, (rankInCluster() + 1) * p.stages / SPLIT};
    if (!RELAY || whole < wholeTiles()) return {(whole += gridDim.x) - gridDim.x, 0, p.stages};
    u32 relayed = uniform((runEnd - 1) / p.stages), tileStart = relayed * p.stages, end = runEnd;
    runEnd = max(runFirst, tileStart);
    return {wholeTiles() + relayed, runEnd - tileStart, end - tileStart};
  }
};
