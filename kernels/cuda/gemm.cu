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
//
// The constants in capitals come from gemmVariant in gemm.go. WEIGHTS_HEADER holds all that depends on the format.
#include "multiplier.cuh"
#include "resident.cuh"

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
    const u8* x =
        p.staged + (u64(corner.batch * p.tokenTiles + corner.tokenTile) * p.stages + tile.firstStage) * X_STAGE_BYTES;
    for_rolled (u32 stage = tile.firstStage; stage < tile.endStage; stage++, x += X_STAGE_BYTES, at.advance(p)) {
      u32 xPlace = shared.x + at.slot * X_STAGE_BYTES;
      Barrier full = shared.full(at.slot);
      shared.empty(at.slot).await(at.lap ^ 1);
      if constexpr (BULK_X) {
        if (threadIdx.x == 0) full.copyBulk(xPlace, x, X_STAGE_BYTES);
      } else if constexpr (!RESIDENT) {
        forLoaderItems<X_STAGE_BYTES / 16>([&](u32 loader, u32 step) {
          copyAsync<16>(xPlace + 16 * loader + 16 * step, x + 16 * loader + 16 * step, true);
        });
      }
      Weights::fetch(shared.weights + at.slot * WEIGHT_STAGE_BYTES, w, corner.firstRow, stage * STAGE_SPANS);
      full.arriveAfterCopies();
      if constexpr (GATHERS) full.arrive();
    }
  });
  awaitOwnCopies();
  if constexpr (SPLIT > 1) awaitInboxes();  // a cluster's barrier counts every thread
}

INLINE void finish(Accumulator& sums, Weights& weights, float factor, const Product& p, const Shared& shared,
                   const Worker& me, const Tile& tile) {
  if (RELAY && tile.endStage < p.stages) return Relay{p, me}.handOn(sums);
  if (RELAY && tile.firstStage > 0) Relay{p, me}.takeOver(sums, tile.firstStage);
  Corner corner(p, PERSISTENT ? kept(tile.index) : 0);
  QuadWriter writer(p, me, corner.batch, corner.firstToken(), corner.firstRow, factor * Weights::FACTOR);
  weights.endTile(p, me, corner.firstToken());
  awaitInboxes();
  Inbox inbox{me, shared.inbox, rankInCluster(), shared.inboxFilled()};
  inbox.gather(
      sums, [&](int quad) { writer.write(quad, weights.finish(me, quad, Accumulator::inRows(me, sums.quad(quad)))); });
}

INLINE void work(const Product& p, const Shared& shared, const Worker& me) {
  if (me.index == 0) shared.initBarriers();
  Multiplier multiplier{p, shared, me};
  forTiles(
      p, [](const Tile&) {},
      [&](const Tile& tile) {
        // A short kernel wants its end prepared early. A long one has no registers for that.
        float factor = RESIDENT ? p.factor() : 0;
        if constexpr (RESIDENT) makeResident(p, shared, me, tile);
        Accumulator sums;
        multiplier.addTile(sums, tile);
        finish(sums, multiplier.weights, RESIDENT ? factor : p.factor(), p, shared, PERSISTENT ? me.afresh() : me,
               tile);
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
