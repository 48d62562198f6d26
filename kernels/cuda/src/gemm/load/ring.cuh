// The shared memory of gemm.cu: a ring of buffers that hold a stage each, and its barriers.
#pragma once
#include WEIGHTS_HEADER
#include "gemm/mma/promotion.cuh"
#include "gemm/epilogue/split_k.cuh"

constexpr int WEIGHT_STAGE_BYTES = Variant::WeightStageBytes;
constexpr bool OWN_SPLIT_K_SPACE = Variant::OwnSplitKSpace;
constexpr int MAX_BUFFERS = 8, X_STAGE_BYTES = STAGE_SPANS * X_SPAN_BYTES;
constexpr bool BULK_X = !RESIDENT && WGMMA, GATHERS = SCALE_UNIT == 1;
static_assert(Weights::STAGE_BYTES <= WEIGHT_STAGE_BYTES && SplitK::BYTES == Variant::SplitKBytes);

// The addresses in shared memory. Split-K sums without a place of their own lie over the rest. plan/plan.go adds up
// the same.
struct Shared {
  u32 x, weights, promotion, splitK, barriers;

  INLINE explicit Shared(const Product& p) {
    extern __shared__ __align__(1024) u8 memory[];
    x = sharedAddress(memory);
    weights = x + (RESIDENT ? ceilDiv(p.stages, SPLIT) : p.buffers) * X_STAGE_BYTES;
    promotion = weights + p.buffers * WEIGHT_STAGE_BYTES;
    splitK = OWN_SPLIT_K_SPACE ? promotion + Promotion::BYTES : x;
    barriers = max(promotion + Promotion::BYTES, splitK + SplitK::BYTES);
  }

  INLINE Barrier full(u32 buffer) const { return {barriers + 16 * buffer + 8}; }
  INLINE Barrier empty(u32 buffer) const { return {barriers + 16 * buffer + 16}; }
  INLINE Barrier unwatched() const { return {barriers + 16 * MAX_BUFFERS + 8}; }  // arriving there spares a condition
  INLINE Barrier splitKFilled() const { return {barriers}; }

  INLINE void initBarriers() const {
    for_unrolled (int buffer = 0; buffer < MAX_BUFFERS; buffer++) {
      full(buffer).init(USES_TMA ? 1 : PRODUCERS * (1 + GATHERS) + BULK_X);
      empty(buffer).init(CONSUMERS);
    }
    if constexpr (BULK_X) unwatched().init(CONSUMERS);
    if constexpr (SPLIT > 1) splitKFilled().init(1);
    if constexpr (SPLIT > 1 || BULK_X) publishBarriersToCluster();
  }
};

// What a stage holds of the activations of a tile of that width.
INLINE u32 xBytesOf(u32 width) { return X_STAGE_BYTES / TOKENS * width; }

// One thread has the tensor memory accelerator copy a stage of prepared activations.
INLINE void requestPrepared(u32 place, Barrier full, const u8* source, u32 width) {
  if (width == TOKENS) return full.copyBulk(place, source, X_STAGE_BYTES);
  for_unrolled (u32 half = 0; half < X_STAGE_BYTES; half += X_HALF_BYTES)
    full.copyBulk(place + half, source + half, 128 * width);
}

// A place in the ring, and the parity of the lap.
struct Cursor {
  u32 buffer = 0, lap = 0;

  INLINE void advance(const Product& p) {
    if (++buffer == p.buffers) buffer = 0, lap ^= 1;
  }
};
