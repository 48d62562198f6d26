// The main loop of gemm.cu: a consumer reads its span of each stage, decodes it and adds it to its sums.
#pragma once
#include "gemm/load/ring.cuh"
#include "gemm/mma/late_scales.cuh"
#include "gemm/schedule/scheduler.cuh"

constexpr int SERIAL_PARTS = Variant::SerialParts;

struct Mainloop {
  const Product& p;
  const Shared& shared;
  const Consumer& me;
  Weights weights{p.w, me};
  SpanOfX myX = SpanOfX::at(me, shared.x + me.kWarp * X_SPAN_BYTES);
  Cursor at;
  u32 width = TOKENS;
  LateScales late{me};
  bool extremeX = false;  // see ActivationRange

  INLINE bool inside(u32 stage) const { return 4 * (stage * STAGE_SPANS + me.kWarp) + me.t < p.w.blocks; }

  template <class Banded> INLINE void addOtherBands(Accumulator& sums, Banded& banded, u32 xStage, u32 stage) const {
    banded.forOtherBands(inside(stage), [&](Octet(&rows)[LANE_ROWS], int octet, float root) {
      sums.addScaled(rows, mmaOrigin(me.afresh(), shared.x + xStage + me.kWarp * X_SPAN_BYTES), octet, root);
    });
  }

  template <bool UNUSUAL> INLINE void decode(Octet (&rows)[LANE_ROWS], u32 stage, int octet) {
    if (octet == 0) weights.prepare<UNUSUAL>(inside(stage));
    for_unrolled (int row = 0; row < LANE_ROWS; row++) rows[row] = weights.decode<UNUSUAL>(row, octet);
  }

  template <class Hook>
  INLINE void addSpan(Accumulator& sums, bool unusual, SpanOfX x, u32 stage, Hook onceEarlierSpansAreRead) {
    for_unrolled (int octet = 0; octet < 4; octet++) {
      Octet rows[LANE_ROWS];
      if (unusual) decode<true>(rows, stage, octet);
      else decode<false>(rows, stage, octet);
      sums.add(rows, x, octet, width);
      sums.awaitEarlier();
      if (octet == Accumulator::LAG - 1) onceEarlierSpansAreRead();
    }
  }

  // Adds stages `first` up to `end`. wgmma goes on reading the ring's activations for a while, so then a stage is
  // released during the next one. A span with other bands interrupts the inner loop, which keeps their code out of it.
  INLINE void addStages(Accumulator& sums, const Tile& tile, u32 first, u32 end) {
    u32 stage = first;
    Barrier previous = shared.unwatched();
    end = uniform(end);
    auto xStage = [&] { return RESIDENT ? stage - tile.firstStage : at.buffer; };
    auto place = [&] { return shared.weights + at.buffer * WEIGHT_STAGE_BYTES; };
    for_rolled (u32 banded = ~0u;; banded = stage) {
      #pragma unroll 1
      do {
        SpanOfX x = myX.advanced(X_STAGE_BYTES, xStage());
        auto releasePrevious = [&] {
          if constexpr (BULK_X) previous.arrive();
        };
        shared.full(at.buffer).await(at.lap);
        weights.read(place(), stage * STAGE_SPANS);
        bool unusual = weights.unusual(place());
        if (Weights::HAS_BANDS && unusual && stage != banded) break;
        if (LATE_SCALES && !unusual && !extremeX) late.addSpan(weights, x);
        else if (WIDTH_STEP < TOKENS) addSpan(sums, !Weights::HAS_BANDS && unusual, x, stage, releasePrevious);
        else if (Weights::HAS_BANDS || !LATE_SCALES && !unusual) addSpan(sums, false, x, stage, releasePrevious);
        else addSpan(sums, true, x, stage, releasePrevious);
        previous = shared.empty(at.buffer);
        if constexpr (!BULK_X) previous.arrive();
        at.advance(p);
      } while (++stage < end);
      sums.awaitAll();
      if (!Weights::HAS_BANDS || stage == end) break;
      if constexpr (Weights::HAS_BANDS) addOtherBands(sums, weights, xStage() * X_STAGE_BYTES, stage);
    }
    if constexpr (BULK_X) previous.arrive();
    if constexpr (LATE_SCALES) late.addTo(sums);
  }

  // Gives the bits of a cluster of SERIAL_PARTS with an ordered split-K: each part is summed from 0, then added.
  INLINE void addPartsInTurn(Accumulator& sums, const Tile& tile) {
    for_rolled (u32 part = 0;; sums = {}) {
      addStages(sums, tile, part * p.stages / SERIAL_PARTS, (part + 1) * p.stages / SERIAL_PARTS);
      PartialSums earlier(p, me.afresh(), blockIdx.x);
      if (part > 0) earlier.addTo(sums);
      if (++part == SERIAL_PARTS) return;
      earlier.store(sums);
    }
  }

  INLINE void addTile(Accumulator& sums, const Tile& tile) {
    TileCoord coord(p, tile);
    weights.beginTile(p, me, coord.firstLine, coord.firstToken());
    if constexpr (WIDTH_STEP < TOKENS) width = uniform(widthOf(tile.assignment));
    if constexpr (SERIAL_PARTS > 1) return addPartsInTurn(sums, tile);
    if constexpr (!FP8) return addStages(sums, tile, tile.firstStage, tile.endStage);
    Promotion promotion{shared.promotion + 16 * me.index};
    u32 first = tile.firstStage;
    for_rolled (;; first += PROMOTION_STAGES) {
      addStages(sums, tile, first, min(first + PROMOTION_STAGES, tile.endStage));
      if (first + PROMOTION_STAGES >= tile.endStage) break;
      promotion.update<true>(sums, first > tile.firstStage);
    }
    if (first > tile.firstStage) promotion.update<false>(sums, true);
  }
};
