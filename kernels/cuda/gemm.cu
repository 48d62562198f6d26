// quant.Gemm on tensor cores, as out^T = W @ X^T, for every format and every M.
//
// A CTA owns a tile of ROWS rows of W by TOKENS rows of X. Four loader warps copy packed weights, as they lie in
// memory, into a ring of stages. The worker warps decode them in registers and multiply:
//
//                  one stage of k
//              +---------+---------+
//     32 rows  | warp 0  | warp 2  |      ROW_WARPS = 2 warps down and K_WARPS = 2 across,
//              +---------+---------+      each a span of 128 k wide
//     32 rows  | warp 1  | warp 3  |
//              +---------+---------+
//
// A cluster of SPLIT CTAs shares out a tile's stages. The activations are either RESIDENT, converted by the workers
// for the CTA's whole part of K while the first weights are on their way, or staged by a pre-pass and sent through
// the ring. In the second case, if nothing splits K, a CTA goes on to further tiles and its loaders run ahead.
#include WEIGHTS_HEADER
#include "activation_share.cuh"
#include "carry.cuh"
#include "results.cuh"
#include "tiles.cuh"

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
    UNROLL for (int slot = 0; slot < MAX_SLOTS; slot++) {
      full(slot).init(LOADERS * (1 + GATHERS) + BULK_X);
      empty(slot).init(WORKERS / 32);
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

// Calls prepare for the first tile, where it must leave global memory alone, and then visit for each.
template <class Prepare, class Visit> INLINE void forTiles(const Product& p, Prepare prepare, Visit visit) {
  Tiles tiles{p};
  Tile tile = tiles.next();
  prepare(tile);
  syncCTA();  // the barriers are ready
  if constexpr (SPLIT > 1) arriveInCluster();
  awaitEarlierKernels();
  for (;; tile = tiles.next()) {
    visit(tile);
    if (tiles.done()) return;
  }
}

// Returns when every inbox of the cluster can take letters. One that lies over the ring must wait for its readers.
INLINE void awaitInboxes() {
  if constexpr (SPLIT > 1) awaitCluster();
  if constexpr (SPLIT > 1 && !OWN_INBOX) arriveInCluster(), awaitCluster();
  else if constexpr (!OWN_INBOX) syncSome<WORKERS>();
}

INLINE void load(const Product& p, const Shared& shared) {
  auto prefetch = [&](const Tile& tile) {
    Corner corner(p, tile.index);
    if constexpr (__CUDA_ARCH__ >= 900)
      Weights::prefetch(p.wOf(corner.batch), corner.firstRow, tile.firstSpan(), min(tile.spans(), p.prefetchSpans));
  };
  Cursor at;
  forTiles(p, prefetch, [&](const Tile& tile) {
    Corner corner(p, tile.index);
    Operand w = p.wOf(corner.batch);
    const u8* x = p.staged + (u64(corner.batch * p.tokenTiles + corner.tokenTile) * p.stages + tile.firstStage) * X_STAGE_BYTES;
    _Pragma("unroll 1") for (u32 stage = tile.firstStage; stage < tile.endStage; stage++, x += X_STAGE_BYTES, at.advance(p)) {
      u32 xPlace = shared.x + at.slot * X_STAGE_BYTES;
      Barrier full = shared.full(at.slot);
      shared.empty(at.slot).await(at.lap ^ 1);
      if constexpr (BULK_X) {
        if (threadIdx.x == 0) full.copyBulk(xPlace, x, X_STAGE_BYTES);
      } else if constexpr (!RESIDENT) {
        forLoaderItems<X_STAGE_BYTES / 16>(
            [&](u32 loader, u32 step) { copyAsync<16>(xPlace + 16 * loader + 16 * step, x + 16 * loader + 16 * step, true); });
      }
      Weights::fetch(shared.weights + at.slot * WEIGHT_STAGE_BYTES, w, corner.firstRow, stage * STAGE_SPANS);
      full.arriveAfterCopies();
      if constexpr (GATHERS) full.arrive();
    }
  });
  awaitOwnCopies();
  if constexpr (SPLIT > 1) awaitInboxes();  // a cluster's barrier counts every thread
}

// Each worker keeps two shares in flight, if there are that many.
INLINE void makeResident(const Product& p, const Shared& shared, const Worker& me, const Tile& tile) {
  Corner corner(p, tile.index);
  Operand x = p.xOf(corner.batch);
  auto token = [](u32 index) { return index / 4 % TOKENS; };
  auto exists = [&](u32 index) { return index - me.lane < tile.spans() * SHARES_IN_SPAN; };  // for the warp
  auto wanted = [&](u32 index) { return index < tile.spans() * SHARES_IN_SPAN && corner.firstToken() + token(index) < x.rows; };
  auto load = [&](ActivationShare& share, u32 index) {
    share.load(x, corner.firstToken() + token(index), tile.firstSpan() + index / SHARES_IN_SPAN, wanted(index));
  };
  auto store = [&](const ActivationShare& share, u32 index) {
    u32 span = shared.x + index / SHARES_IN_SPAN * X_SPAN_BYTES;
    share.store<false>(token(index), wanted(index), [&](u32 offset, uint4 chunk) { storeShared(span + offset, chunk); });
  };

  ActivationShare even, odd;
  load(even, me.index);
  _Pragma("unroll 1") for (u32 index = me.index; exists(index); index += 2 * WORKERS) {
    if (exists(index + WORKERS)) load(odd, index + WORKERS);
    store(even, index);
    if (!exists(index + WORKERS)) break;
    load(even, index + 2 * WORKERS);
    store(odd, index + WORKERS);
  }
  if constexpr (WGMMA) publishToTensorCores();
  syncSome<WORKERS>();
}

// A worker's way through the ring.
struct Multiplier {
  const Product& p;
  const Shared& shared;
  const Worker& me;
  Weights weights{me};
  u32 myX = Accumulator::origin(me, shared.x + me.kWarp * X_SPAN_BYTES);
  Cursor at;

  INLINE void release(u32 slot, bool wanted = true) const {
    __syncwarp();
    shared.empty(slot).arrive(wanted & (me.lane == 0));
  }

  template <bool UNUSUAL, class Hook> INLINE void addSpan(Accumulator& sums, u32 x, u32 stage, Hook whenLastSpanIsRead) {
    weights.prepare<UNUSUAL>(4 * (stage * STAGE_SPANS + me.kWarp) + me.t < p.w.blocks);
    UNROLL for (int octet = 0; octet < 4; octet++) {
      Octet rows[4];
      UNROLL for (int row = 0; row < 4; row++) rows[row] = weights.decode<UNUSUAL>(row, octet);
      sums.add(rows, x, octet);
      sums.awaitEarlier();
      if (octet == Accumulator::LAG - 1) whenLastSpanIsRead();
    }
  }

  // Adds stages `first` up to `end`. wgmma goes on reading the ring's activations for a while, so then a stage is
  // released during the next one.
  INLINE void addStages(Accumulator& sums, const Tile& tile, u32 first, u32 end) {
    u32 stage = first, previous = 0;
    _Pragma("unroll 1") do {
      u32 x = myX + (RESIDENT ? stage - tile.firstStage : at.slot) * X_STAGE_BYTES;
      u32 place = shared.weights + at.slot * WEIGHT_STAGE_BYTES;
      auto releasePrevious = [&] { if constexpr (BULK_X) release(previous, stage > first); };
      shared.full(at.slot).await(at.lap);
      weights.read(place, stage * STAGE_SPANS);
      if (!weights.unusual(place)) addSpan<false>(sums, x, stage, releasePrevious);
      else addSpan<true>(sums, x, stage, releasePrevious);
      previous = at.slot;
      if constexpr (!BULK_X) release(previous);
      at.advance(p);
    } while (++stage < end);
    sums.awaitAll();
    if constexpr (BULK_X) release(previous);
  }

  INLINE void addTile(Accumulator& sums, const Tile& tile) {
    weights.beginTile(p, me, Corner(p, tile.index).firstRow);
    if constexpr (!FP8) return addStages(sums, tile, tile.firstStage, tile.endStage);
    Carry carry{shared.carry + 16 * me.index};
    u32 first = tile.firstStage;
    _Pragma("unroll 1") for (;; first += CARRY_STAGES) {
      addStages(sums, tile, first, min(first + CARRY_STAGES, tile.endStage));
      if (first + CARRY_STAGES >= tile.endStage) break;
      carry.update<true>(sums, first > tile.firstStage);
    }
    if (first > tile.firstStage) carry.update<false>(sums, true);
  }
};

INLINE void finish(Accumulator& sums, Weights& weights, float factor, const Product& p, const Shared& shared,
                   const Worker& me, const Tile& tile) {
  if (RELAY && tile.endStage < p.stages) return Relay{p, me}.handOn(sums);
  if (RELAY && tile.firstStage > 0) Relay{p, me}.takeOver(sums, tile.firstStage);
  Corner corner(p, PERSISTENT ? kept(tile.index) : 0);
  QuadWriter writer(p, me, corner.batch, corner.firstToken(), corner.firstRow, factor * Weights::FACTOR);
  weights.endTile(p, me, corner.firstToken());
  awaitInboxes();
  Inbox inbox{me, shared.inbox, rankInCluster(), shared.inboxFilled()};
  inbox.gather(sums, [&](int quad) { writer.write(quad, weights.finish(me, quad, sums.quad(quad))); });
}

INLINE void work(const Product& p, const Shared& shared, const Worker& me) {
  if (me.index == 0) shared.initBarriers();
  Multiplier multiplier{p, shared, me};
  forTiles(p, [](const Tile&) {}, [&](const Tile& tile) {
    // A short kernel wants its end prepared early. A long one has no registers for that.
    float factor = RESIDENT ? p.factor() : 0;
    if constexpr (RESIDENT) makeResident(p, shared, me, tile);
    Accumulator sums;
    multiplier.addTile(sums, tile);
    finish(sums, multiplier.weights, RESIDENT ? factor : p.factor(), p, shared, PERSISTENT ? me.afresh() : me, tile);
  });
}

extern "C" __global__ void __launch_bounds__(LOADERS + WORKERS, CTAS_IN_SM) gemm(const __grid_constant__ Product p) {
  admitNextKernel();
  Shared shared(p);
  u32 warp = uniform(threadIdx.x / 32);
  if (warp < LOADERS / 32) {
    if constexpr (WORKER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    load(p, shared);
  } else {
    if constexpr (WORKER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WORKER_REGISTERS));
    work(p, shared, Worker(warp - LOADERS / 32, threadIdx.x));
  }
}
