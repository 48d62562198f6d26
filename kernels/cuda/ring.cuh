// The shared memory of gemm.cu: a ring of slots that hold a stage each, and its barriers.
#pragma once
#include "carry.cuh"
#include "results.cuh"

constexpr int MAX_SLOTS = 8, X_STAGE_BYTES = STAGE_SPANS * X_SPAN_BYTES;
constexpr bool BULK_X = !RESIDENT && WGMMA, GATHERS = SCALE_UNIT == 1;
static_assert(Weights::STAGE_BYTES <= WEIGHT_STAGE_BYTES && Inbox::BYTES == INBOX_BYTES);

// The addresses in shared memory. An inbox without a place of its own lies over the rest. plan.go adds up the same.
struct Shared {
  u32 x, weights, carry, inbox, barriers;

  INLINE explicit Shared(const Product& p) {
    extern __shared__ __align__(1024) u8 memory[];
    x = sharedAddress(memory);
    weights = x + (RESIDENT ? ceilDiv(p.stages, SPLIT) : p.slots) * X_STAGE_BYTES;
    carry = weights + p.slots * WEIGHT_STAGE_BYTES;
    inbox = OWN_INBOX ? carry + Carry::BYTES : x;
    barriers = max(carry + Carry::BYTES, inbox + Inbox::BYTES);
  }

  INLINE Barrier full(u32 slot) const { return {barriers + 16 * slot + 8}; }
  INLINE Barrier empty(u32 slot) const { return {barriers + 16 * slot + 16}; }
  INLINE Barrier inboxFilled() const { return {barriers}; }

  INLINE void initBarriers() const {
    for_unrolled (int slot = 0; slot < MAX_SLOTS; slot++) {
      full(slot).init(MAPPED ? 1 : LOADERS * (1 + GATHERS) + BULK_X);
      empty(slot).init(WORKERS);
    }
    if constexpr (SPLIT > 1) inboxFilled().init(1);
    if constexpr (SPLIT > 1 || BULK_X) publishBarriersToCluster();
  }
};

// A place in the ring, and the parity of the lap.
struct Cursor {
  u32 slot = 0, lap = 0;

  INLINE void advance(const Product& p) {
    if (++slot == p.slots) slot = 0, lap ^= 1;
  }
};
