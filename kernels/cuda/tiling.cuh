// The sizes that follow from a tiling of gemm.cu, and who a thread is.
#pragma once
#include "activations.cuh"
#include "product.cuh"
#include "tensor_map.cuh"

// A lane owns LANE_ROWS rows: 4, or 2 so that twice as many tokens share the work of decoding them.
constexpr int WARP_ROWS = 8 * LANE_ROWS, ROWS = WARP_ROWS * ROW_WARPS;
constexpr int STAGE_SPANS = K_WARPS, STAGE_BLOCKS = 4 * STAGE_SPANS;
constexpr int LOADERS = 128, WORKERS = 32 * ROW_WARPS * K_WARPS;

// Persistent CTAs loop over tiles. Others have one each, in a grid of [token tile and rank, row tile, batch].
constexpr bool PERSISTENT = K_WARPS * SPLIT == 1 && !RESIDENT;

// A thread that multiplies. Lane 4g + t owns block t of each span, in LANE_ROWS of its warp's rows.
struct Worker {
  u32 index, rowWarp, kWarp, lane, g, t;

  INLINE Worker(u32 warp, u32 thread) : index(thread - LOADERS), rowWarp(warp % ROW_WARPS), kWarp(warp / ROW_WARPS) {
    lane = thread % 32, g = lane / 4, t = lane % 4;
  }

  // The same, but nothing that follows from it can be worked out earlier and kept in a register meanwhile.
  INLINE Worker afresh() const { return {uniform(kWarp * ROW_WARPS + rowWarp), kept(threadIdx.x)}; }
};

// The tensors of W, as maps.go describes them.
struct WeightMaps {
  TensorMap codes, scales, zeros;
};

// What a format's Weights do unless they say otherwise. Each also has STAGE_BYTES, prefetch, read and decode, and
// two ways to copy a stage: all loaders fetch it, or if MAPPED one thread requests it from the tensor memory
// accelerator.
struct WeightsBase {
  // What the sums must be multiplied by.
  static constexpr float FACTOR = 1;
  // Whether a lane's rows follow each other.
  static constexpr bool CONSECUTIVE_ROWS = true;

  INLINE void beginTile(const Product&, const Worker&, u32 firstRow, u32 firstToken) {}
  // Puts back into the sums what decoding took out. The whole warp calls it.
  INLINE void endTile(const Worker&, float* sums) const {}
  // Whether the span that was read needs the slower decode<true>. Warps that share a wgmma agree.
  INLINE bool unusual(u32) const { return false; }
  // Works out what the four octets of a block have in common. `inside` is false for a block past the end of K.
  template <bool UNUSUAL> INLINE void prepare(bool inside) {}
  // In the tile: the first of the four rows whose results a lane stores.
  static INLINE u32 quadRow(const Worker& me) { return (WARP_ROWS * me.rowWarp + LANE_ROWS * me.g) / 4 * 4; }
  // Turns a quad of sums into those of the rows from quadRow on. The whole warp calls it.
  static INLINE float4 inOrder(const Worker&, float4 sums) { return sums; }
};

// Calls visit(loader, step) for each item `loader + step` below COUNT that this loader owns. Where positions are bit
// fields of an item's number, they add up from the two, and the compiler folds the step's into constants.
template <int COUNT, class Visit> INLINE void forLoaderItems(Visit visit) {
  u32 loader = threadIdx.x % LOADERS;
  for_unrolled (u32 step = 0; step < COUNT; step += LOADERS)
    if (step + LOADERS <= COUNT || loader + step < COUNT) visit(loader, step);
}

// The loaders ask L2 for `count` runs of `bytes`, which lie `pitch` apart.
INLINE void prefetchRuns(const void* first, i64 pitch, u32 count, u32 bytes) {
  u32 lines = ceilDiv(bytes, 128);
  for_rolled (u32 line = threadIdx.x; line < count * lines; line += LOADERS)
    prefetchToL2((const u8*)first + line / lines * pitch + line % lines * 128);
}
