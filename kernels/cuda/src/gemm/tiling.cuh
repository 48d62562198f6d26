// The sizes that follow from a tiling of gemm.cu, and who a thread is.
#pragma once
#include "common/tensor_map.cuh"
#include "gemm/activations/layout.cuh"
#include "gemm/epilogue/epilogue.cuh"

constexpr int ROW_WARPS = Variant::RowWarps, K_WARPS = Variant::KWarps, SPLIT = Variant::Split;
constexpr bool WGMMA = Variant::WGMMA, RESIDENT = Variant::Resident, STREAM_K = Variant::StreamK;
constexpr bool USES_TMA = Variant::usesTMA;
constexpr int MMA_TYPE = Variant::mmaType, SCALE_UNIT = Variant::scaleUnit;

// A lane owns LANE_ROWS rows: 4, or 2 so that twice as many tokens share the work of decoding them.
constexpr int LANE_ROWS = Variant::LaneRows, WARP_ROWS = 8 * LANE_ROWS, ROWS = WARP_ROWS * ROW_WARPS;
constexpr int STAGE_SPANS = K_WARPS, STAGE_BLOCKS = 4 * STAGE_SPANS;
constexpr int PRODUCERS = 128, CONSUMERS = 32 * ROW_WARPS * K_WARPS;

// Persistent CTAs loop over tiles. Others have one each.
constexpr bool PERSISTENT = K_WARPS * SPLIT == 1 && !RESIDENT;

// An expert's last tile is seldom full. Its width is how many of its tokens are loaded and multiplied.
constexpr int WIDTH_STEP = TOKENS / Variant::Widths;

INLINE u32 widthOf(Assignment tile) {
  return WIDTH_STEP == TOKENS ? TOKENS : ceilDiv(u32(tile.tokens), WIDTH_STEP) * WIDTH_STEP;
}

// A tile's rows are copied as one run of W, or as two if its gate rows and its up rows lie far apart.
constexpr int PARTS = PAIRED && PAIRING == HALVES ? 2 : 1, PART_ROWS = ROWS / PARTS;
static_assert(PART_ROWS % 32 == 0);

// Calls visit(part, its first row in W).
template <class Visit> INLINE void forParts(u32 firstLine, const Operand& w, Visit visit) {
  for_unrolled (int part = 0; part < PARTS; part++) visit(part, firstLine / PARTS + part * (w.rows / 2));
}

// A thread that multiplies. Lane 4g + t owns block t of each span, in LANE_ROWS of its warp's rows.
struct Consumer {
  u32 index, rowWarp, kWarp, lane, g, t;

  INLINE Consumer(u32 warp, u32 thread)
      : index(thread - PRODUCERS), rowWarp(warp % ROW_WARPS), kWarp(warp / ROW_WARPS) {
    lane = thread % 32, g = lane / 4, t = lane % 4;
  }

  // The same, but nothing that follows from it can be worked out earlier and kept in a register meanwhile.
  INLINE Consumer afresh() const { return {uniform(kWarp * ROW_WARPS + rowWarp), kept(threadIdx.x)}; }
};

// The tensors of W, as its format in Go describes them.
struct WeightMaps {
  TensorMap codes, scales, zeros;
};

// What a format's Weights do unless they say otherwise. Each also has STAGE_BYTES, prefetch, read and decode, and
// two ways to copy a part of a stage: all producers fetch it, or if USES_TMA one thread requests it from the tensor
// memory accelerator, which moves COPIED_BYTES for the stage.
struct WeightsBase {
  // What the sums must be multiplied by.
  static constexpr float FACTOR = 1;
  // Whether a lane's lines follow each other.
  static constexpr bool CONSECUTIVE_LINES = true, HAS_ZEROS = false;
  // Whether an unusual span needs forOtherBands first, in place of decode<true>: see weights/mxfp4_f16.cuh.
  static constexpr bool HAS_BANDS = false;

  INLINE void beginTile(const Product&, const Consumer&, u32 firstRow, u32 firstToken) {}
  // Puts back into the sums what decoding took out. The whole warp calls it.
  INLINE void endTile(const Consumer&, float* sums) const {}
  // Whether the span that was read needs the slower decode<true>. Warps that share a wgmma agree.
  INLINE bool unusual(u32) const { return false; }
  // Works out what the four octets of a block have in common. `inside` is false for a block past the end of K.
  template <bool UNUSUAL> INLINE void prepare(bool inside) {}
  // In the tile: the first of the four lines whose results a lane stores.
  static INLINE u32 quadLine(const Consumer& me) { return (WARP_ROWS * me.rowWarp + LANE_ROWS * me.g) / 4 * 4; }
  // Turns a quad of sums into those of the lines from quadLine on. The whole warp calls it.
  static INLINE float4 inOrder(const Consumer&, float4 sums) { return sums; }
};

// Calls visit(producer, step) for each item `producer + step` below COUNT that this producer owns. Where positions are
// bit fields of an item's number, they add up from the two, and the compiler folds the step's into constants.
template <int COUNT, class Visit> INLINE void forProducerItems(Visit visit) {
  u32 producer = threadIdx.x % PRODUCERS;
  for_unrolled (u32 step = 0; step < COUNT; step += PRODUCERS)
    if (step + PRODUCERS <= COUNT || producer + step < COUNT) visit(producer, step);
}

// The producers ask L2 for `count` runs of `bytes`, which lie `pitch` apart.
INLINE void prefetchRuns(const void* first, i64 pitch, u32 count, u32 bytes) {
  u32 lines = ceilDiv(bytes, 128);
  for_rolled (u32 line = threadIdx.x; line < count * lines; line += PRODUCERS)
    prefetchToL2((const u8*)first + line / lines * pitch + line % lines * 128);
}
