// The sizes that follow from a tiling of gemm.cu, and who a thread is.
#pragma once
#include "activations.cuh"
#include "shared.cuh"

constexpr int ROWS = 32 * ROW_WARPS;
constexpr int STAGE_SPANS = K_WARPS * SPANS, STAGE_BLOCKS = 4 * STAGE_SPANS;
constexpr int LOADERS = 128, WORKERS = 32 * ROW_WARPS * K_WARPS;

// A thread that multiplies. Lane 4g + t owns block t of each span, in four of its warp's 32 rows.
struct Worker {
  u32 index, rowWarp, kWarp, lane, g, t;

  INLINE explicit Worker(u32 warp) : index(threadIdx.x - LOADERS), rowWarp(warp % ROW_WARPS), kWarp(warp / ROW_WARPS) {
    lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  }
};

// Hides how a value came about. The assembler would rather work an offset out again in every stage than keep it.
INLINE u32 kept(u32 v) { return __shfl_sync(ALL_LANES, v, threadIdx.x % 32); }

// Calls visit(loader, step) for each item `loader + step` below COUNT that this loader owns. Where positions are bit
// fields of an item's number, they add up from the two, and the compiler folds the step's into constants.
template <int COUNT, class Visit> INLINE void forLoaderItems(Visit visit) {
  u32 loader = threadIdx.x % LOADERS;
  UNROLL for (u32 step = 0; step < COUNT; step += LOADERS)
    if (step + LOADERS <= COUNT || loader + step < COUNT) visit(loader, step);
}

// The two things that loaders do with the pieces of a stage.
struct CopyToStage {
  static constexpr bool WRITES = true;
  u32 stage;

  template <int BYTES> INLINE void move(u32 offset, const u8* source, bool inside) const {
    copyAsync<BYTES>(stage + offset, source, inside);
  }
};

struct PrefetchStage {
  static constexpr bool WRITES = false;

  template <int BYTES> INLINE void move(u32, const u8* source, bool inside) const {
    if (inside) prefetchToL2(source);
  }
};
