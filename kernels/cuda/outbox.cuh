// Sends a tile's results through the ring, so that the workers go on to the next tile while they are stored.
//
// The results take the place of the activations in the slots after the tile's last stage, BOX_TOKENS tokens to a slot.
// The courier lends such a slot by calling it full, and the workers release it with the results in it. When it comes
// round again, the tensor memory accelerator stores them. BOX_TOKENS is 0 where the workers store their own results.
#pragma once
#include "ring.cuh"
#include "tiles.cuh"

struct Outbox {
  // A slot holds boxes of 128 bytes for each token.
  static constexpr int BOXES = ROWS * RESULT_BYTES / 128, BOX_BYTES = BOX_TOKENS * 128;
  static_assert(BOX_TOKENS % 8 == 0 && BOXES * BOX_BYTES <= X_STAGE_BYTES);

  u32 lent = 0;    // a bit for each slot
  u32 token, row;  // in lane s: where the results in slot s belong

  INLINE void lend(const Shared& shared, u32 slot, u32 firstToken, u32 firstRow) {
    lent |= 1 << slot;
    if (threadIdx.x == slot) token = firstToken, row = firstRow;
    if (elected()) awaitOwnBoxes(), shared.full(slot).arrive();
  }

  // Begins to store the results that a released slot holds, if any.
  INLINE void send(const TensorMap& map, const Shared& shared, u32 slot) {
    if (!(lent >> slot & 1)) return;
    lent ^= 1 << slot;
    u32 firstToken = __shfl_sync(ALL_LANES, token, slot), word = __shfl_sync(ALL_LANES, row, slot) / (4 / RESULT_BYTES);
    if (elected())
      for_unrolled (int box = 0; box < BOXES; box++)
        map.store(shared.x + slot * X_STAGE_BYTES + box * BOX_BYTES, word + 32 * box, firstToken);
  }

  // All workers call it.
  template <int BOX = BOX_TOKENS> static INLINE void fill(Accumulator& sums, const Product& p, const Shared& shared,
                                                          const Worker& me, Cursor& at, u32 firstRow, float factor) {
    static_assert(TOKENS % BOX == 0);
    constexpr int SLOTS = TOKENS / BOX, QUADS_IN_SLOT = Accumulator::QUADS / SLOTS;
    // Pairs of rows are stored as they are, which saves trading them for quads.
    constexpr bool PAIRS = LANE_ROWS == 2 && Weights::CONSECUTIVE_ROWS;
    u32 row = PAIRS ? WARP_ROWS * me.rowWarp + 2 * me.g : Weights::quadRow(me), byte = row * RESULT_BYTES;
    Scaling<PAIRS ? 2 : 4> scaling(p, firstRow + row, factor);
    for_unrolled (int slot = 0; slot < SLOTS; slot++, at.advance(p)) {
      auto placeOf = [&](int tokenStep) {
        u32 token = (PAIRS ? 2 * me.t : Accumulator::firstToken(me)) + tokenStep % 8;
        u32 box = shared.x + at.slot * X_STAGE_BYTES + byte / 128 * BOX_BYTES;
        return box + swizzled<128>(token * 128 + byte % 128) + tokenStep % BOX / 8 * 8 * 128;
      };
      shared.full(at.slot).await(at.lap);
      for_unrolled (int i = 0; i < QUADS_IN_SLOT; i++) {
        int quad = slot * QUADS_IN_SLOT + i, step = Accumulator::tokenStep(quad);
        if constexpr (PAIRS) {
          float4 v = sums.quad(quad);
          storeShared(placeOf(step), scaling(v.x, v.z));
          storeShared(placeOf(step + 1), scaling(v.y, v.w));
        } else {
          storeShared(placeOf(step), scaling(quadInRows(sums, me, quad)));
        }
      }
      publishToAsyncUnits();
      shared.empty(at.slot).arrive();
    }
  }
};
