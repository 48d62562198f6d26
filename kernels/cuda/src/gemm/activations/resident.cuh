// Converts a CTA's activations into its shared memory, in place of a pre-pass.
#pragma once
#include "gemm/activations/share.cuh"
#include "gemm/load/ring.cuh"
#include "gemm/mma/late_scales.cuh"
#include "gemm/schedule/scheduler.cuh"

// Each consumer keeps two shares in flight, if there are that many. Returns whether the activations are too extreme
// for late scales.
INLINE bool makeResident(const Product& p, const Shared& shared, const Consumer& me, const Tile& tile) {
  TileCoord coord(p, tile);
  Operand x = p.xOf(coord.batch);
  auto token = [](u32 index) { return index / 4 % TOKENS; };
  auto exists = [&](u32 index) { return index - me.lane < tile.spans() * SHARES_IN_SPAN; };  // for the warp
  auto wanted = [&](u32 index) { return index < tile.spans() * SHARES_IN_SPAN && coord.has(p, token(index)); };
  auto load = [&](ActivationShare& share, u32 index) {
    share.load(x, coord.xRow(p, token(index)), tile.firstSpan() + index / SHARES_IN_SPAN, wanted(index));
  };
  ActivationRange range;
  auto store = [&](const ActivationShare& share, u32 index) {
    u32 span = shared.x + index / SHARES_IN_SPAN * X_SPAN_BYTES;
    share.store<false>(token(index), wanted(index), [&](u32 offset, uint4 chunk) {
      storeShared(span + offset, chunk);
      if constexpr (ActivationRange::MATTERS) range.include(chunk);
    });
  };

  ActivationShare even, odd;
  load(even, me.index);
  for_rolled (u32 index = me.index; exists(index); index += 2 * CONSUMERS) {
    if (exists(index + CONSUMERS)) load(odd, index + CONSUMERS);
    store(even, index);
    if (!exists(index + CONSUMERS)) break;
    load(even, index + 2 * CONSUMERS);
    store(odd, index + CONSUMERS);
  }
  if constexpr (WGMMA) publishToAsyncUnits();
  if constexpr (ActivationRange::MATTERS) return uniform(syncSomeAndAsk<CONSUMERS>(range.isExtreme()));
  syncSome<CONSUMERS>();
  return false;
}
