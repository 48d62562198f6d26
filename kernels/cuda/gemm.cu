// quant.Gemm on tensor cores, as out^T = W @ X^T, for every format and every M.
//
// A CTA owns a tile of ROWS rows of W by TOKENS rows of X. Its first four warps copy packed weights, as they lie in
// memory, into a ring of stages: all of them (loaders.cuh), or one through tensor maps (courier.cuh). The worker warps
// decode them in registers and multiply:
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
// Its results may then leave through the ring too (outbox.cuh), and staging may overlap with it (stagers.cuh).
//
// The constants in capitals come from gemmVariant in gemm.go. WEIGHTS_HEADER holds all that depends on the format.
#include "courier.cuh"
#include "loaders.cuh"
#include "multiplier.cuh"
#include "resident.cuh"

// gemm.go mirrors it.
template <bool WITH_MAPS> struct Arguments : Product {};
template <> struct Arguments<true> : Product {
  Maps maps;
};

// Until this returns, a thread may only prefetch from global memory.
INLINE void awaitStart() {
  syncCTA();  // the barriers are ready
  if constexpr (SPLIT > 1) arriveInCluster();
  awaitEarlierKernels();
}

// Returns when every inbox of the cluster can take letters. One that lies over the ring must wait for its readers.
INLINE void awaitInboxes() {
  if constexpr (SPLIT > 1) awaitCluster();
  if constexpr (SPLIT > 1 && !OWN_INBOX) arriveInCluster(), awaitCluster();
  else if constexpr (!OWN_INBOX) syncSome<WORKERS>();
}

template <bool WITH_MAPS> INLINE void load(const Arguments<WITH_MAPS>& p, const Shared& shared, u32 warp) {
  Tiles tiles{p};
  Tile first = tiles.next();
  Corner corner(p, first.index);
  if constexpr (WITH_MAPS) p.maps.prefetch();
  if constexpr (__CUDA_ARCH__ >= 900)
    Weights::prefetch(p.wOf(corner.batch), corner.firstRow, first.firstSpan(), min(first.spans(), p.prefetchSpans));
  awaitStart();
  if constexpr (!WITH_MAPS) loadTiles(p, shared, tiles, first);
  else if (warp == 0) deliverTiles(p, p.maps, shared, tiles, first);
  else if constexpr (OVERLAPPED) stageTheRest(p);
  if constexpr (SPLIT > 1) awaitInboxes();  // a cluster's barrier counts every thread
}

INLINE void finish(Accumulator& sums, Multiplier& multiplier, float factor, const Worker& me, const Tile& tile) {
  const Product& p = multiplier.p;
  const Shared& shared = multiplier.shared;
  if (RELAY && tile.endStage < p.stages) return Relay{p, me}.handOn(sums);
  if (RELAY && tile.firstStage > 0) Relay{p, me}.takeOver(sums, tile.firstStage);
  Corner corner(p, PERSISTENT ? kept(tile.index) : 0);
  multiplier.weights.endTile(me, sums.sums);
  if constexpr (BOX_TOKENS > 0) {
    Outbox::fill(sums, p, shared, me, multiplier.at, corner.firstRow, factor);
  } else {
    QuadWriter writer(p, me, corner.batch, corner.firstToken(), corner.firstRow, factor);
    awaitInboxes();
    Inbox inbox{me, shared.inbox, rankInCluster(), shared.inboxFilled()};
    inbox.gather(sums, [&](int quad) { writer.write(quad, quadInRows(sums, me, quad)); });
  }
}

INLINE void work(const Product& p, const Shared& shared, const Worker& me) {
  if (me.index == 0) shared.initBarriers();
  Multiplier multiplier{p, shared, me};
  Tiles tiles{p};
  Tile first = tiles.next();
  awaitStart();
  tiles.forEachFrom(first, [&](const Tile& tile) {
    // A short kernel wants its end prepared early. A long one has no registers for that.
    float factor = RESIDENT ? p.factor() : 0;
    if constexpr (RESIDENT) makeResident(p, shared, me, tile);
    Accumulator sums;
    multiplier.addTile(sums, tile);
    finish(sums, multiplier, RESIDENT ? factor : p.factor(), PERSISTENT ? me.afresh() : me, tile);
  });
}

extern "C" __global__ void __launch_bounds__(LOADERS + WORKERS, CTAS_IN_SM)
    gemm(const __grid_constant__ Arguments<MAPPED> p) {
  // Beside the staged wgmma plans there is seldom room for a CTA of the next kernel. Admitted early, its CTAs would
  // crowd into the few idle SMs: a pre-pass took 2 to 3 us longer on an H200.
  if constexpr (!BULK_X) admitNextKernel();
  Shared shared(p);
  u32 warp = uniform(threadIdx.x / 32);
  if (warp < LOADERS / 32) {
    if constexpr (WORKER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    load(p, shared, warp);
  } else {
    if constexpr (WORKER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WORKER_REGISTERS));
    work(p, shared, Worker(warp - LOADERS / 32, threadIdx.x));
  }
}
