// Converts a CTA's activations into its shared memory, in place of a pre-pass.
#pragma once
#include "activation_share.cuh"
#include "ring.cuh"
#include "tiles.cuh"

// Each worker keeps two shares in flight, if there are that many.
INLINE void makeResident(const Product& p, const Shared& shared, const Worker& me, const Tile& tile) {
  Corner corner(p, tile.index);
  Operand x = p.xOf(corner.batch);
  auto token = [](u32 index) { return index / 4 % TOKENS; };
  auto exists = [&](u32 index) { return index - me.lane < tile.spans() * SHARES_IN_SPAN; };  // for the warp
  auto wanted = [&](u32 index) {
    return index < tile.spans() * SHARES_IN_SPAN && corner.firstToken() + token(index) < x.rows;
  };
  auto load = [&](ActivationShare& share, u32 index) {
    share.load(x, corner.firstToken() + token(index), tile.firstSpan() + index / SHARES_IN_SPAN, wanted(index));
  };
  auto store = [&](const ActivationShare& share, u32 index) {
    u32 span = shared.x + index / SHARES_IN_SPAN * X_SPAN_BYTES;
    share.store<false>(token(index), wanted(index),
                       [&](u32 offset, uint4 chunk) { storeShared(span + offset, chunk); });
  };

  ActivationShare even, odd;
  load(even, me.index);
  for_rolled (u32 index = me.index; exists(index); index += 2 * WORKERS) {
    if (exists(index + WORKERS)) load(odd, index + WORKERS);
    store(even, index);
    if (!exists(index + WORKERS)) break;
    load(even, index + 2 * WORKERS);
    store(odd, index + WORKERS);
  }
  if constexpr (WGMMA) publishToAsyncUnits();
  syncSome<WORKERS>();
}
