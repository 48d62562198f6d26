// Which tiles a CTA of gemm.cu works on, and which of their stages.
#pragma once
#include "gemm/schedule/stream_k.cuh"

// A tile's number, and the stages of it that are this CTA's.
struct Tile {
  u32 index, firstStage, endStage;
  Assignment assignment;

  INLINE u32 firstSpan() const { return firstStage * STAGE_SPANS; }
  INLINE u32 spans() const { return (endStage - firstStage) * STAGE_SPANS; }
};

INLINE u32 rankInCluster() { return blockIdx.x % SPLIT; }

// Work runs through a rasterisation group of token tiles before its next step, to further rows or further k, so that
// the tiles in flight share their operands in L2. The first group is as narrow as one wave allows, to have less to
// prepare for it.
struct Raster {
  u32 first, width, step, tokenTile;  // the first two are the group's

  INLINE Raster(const Product& p, u32 tokenTiles, u32 index, u32 steps) {
    bool later = index >= p.firstRasterGroup * steps;
    first =
        later ? p.firstRasterGroup + (index - p.firstRasterGroup * steps) / (p.rasterGroup * steps) * p.rasterGroup : 0;
    width = min(later ? p.rasterGroup : p.firstRasterGroup, tokenTiles - first);
    index -= first * steps;
    step = index / width, tokenTile = first + index % width;
  }

  // The index of another step for the same tokens.
  INLINE u32 indexOf(u32 step, u32 steps) const { return first * steps + step * width + tokenTile - first; }
};

// Where a tile lies in the product. CTAs with one tile are in a grid of [token tile and rank, row tile, batch], or if
// ROUTED of [rank, row tile, token tile], so that those without tokens come last.
struct TileCoord : TokenTile {
  u32 firstLine = blockIdx.y * ROWS;

  INLINE TileCoord(const Product& p, u32 index, Assignment assignment)
      : TokenTile{ROUTED ? 0 : blockIdx.z, ROUTED ? blockIdx.z : blockIdx.x / SPLIT, assignment} {
    if constexpr (PERSISTENT && ROUTED) {
      firstLine = index % p.rowTiles * ROWS, tokenTile = index / p.rowTiles;
    } else if constexpr (PERSISTENT) {
      Raster place(p, p.allTokenTiles(), index, p.rowTiles);
      firstLine = place.step * ROWS, batch = place.tokenTile / p.tokenTiles, tokenTile = place.tokenTile % p.tokenTiles;
    }
  }

  INLINE TileCoord(const Product& p, const Tile& tile) : TileCoord(p, tile.index, tile.assignment) {}

  INLINE const u8* prepared(const Product& p, u32 stage) const {
    return p.prepared + (u64(batch * p.tokenTiles + tokenTile) * p.stages + stage) * (STAGE_SPANS * X_SPAN_BYTES);
  }
};

// Yields a CTA's whole tiles, then its stream-K run, in which CTAs drift too far apart to share operands in L2.
struct Scheduler {
  const Product& p;
  u32 tokenTiles = PERSISTENT && ROUTED ? *p.sorted.tileCount : p.allTokenTiles();
  u32 whole = blockIdx.x, runFirst = STREAM_K ? runStart(p, blockIdx.x) : 0,
      runEnd = STREAM_K ? runStart(p, blockIdx.x + 1) : 0;

  INLINE u32 wholeTiles() const { return p.rowTiles * tokenTiles - (STREAM_K ? p.streamedTiles : 0); }
  INLINE bool done() const { return !PERSISTENT || (runEnd == runFirst && whole >= wholeTiles()); }

  // Whether the CTA, and so its whole cluster, has no tile at all.
  INLINE bool idle() const { return ROUTED && (PERSISTENT ? done() : assignmentOf(p, blockIdx.z).tokens == 0); }

  // Visits `tile`, which next has yielded, and those after it.
  template <class Visit> INLINE void forEachFrom(Tile tile, Visit visit) {
    for (;; tile = next()) {
      visit(tile);
      if (done()) return;
    }
  }

  INLINE Tile next() {
    if constexpr (!PERSISTENT)
      return {0, rankInCluster() * p.stages / SPLIT, (rankInCluster() + 1) * p.stages / SPLIT,
              assignmentOf(p, blockIdx.z)};
    if (!STREAM_K || whole < wholeTiles()) return wholeTile((whole += gridDim.x) - gridDim.x);
    u32 streamed = uniform((runEnd - 1) / p.stages), tileStart = streamed * p.stages, end = runEnd;
    runEnd = max(runFirst, tileStart);
    return {wholeTiles() + streamed, runEnd - tileStart, end - tileStart};
  }

  // Only the device knows how many tiles a routing has, so theirs are rasterised here, and then numbered row by row.
  INLINE Tile wholeTile(u32 index) const {
    if constexpr (!ROUTED) return {index, 0, p.stages};
    if (p.rasterGroup > 1) {
      Raster place(p, tokenTiles, index, p.rowTiles);
      index = place.tokenTile * p.rowTiles + place.step;
    }
    return {index, 0, p.stages, assignmentOf(p, index / p.rowTiles)};
  }
};
