// A product on tensor cores, as out^T = W @ X^T, for every format and every M, dense or by experts.
//
// A CTA owns a tile of ROWS rows of W by TOKENS rows of X. Its first four warps, the producers, copy packed weights as
// they lie in memory into a ring of buffers: all of them (thread_producer.cuh), or one through tensor maps
// (tma_producer.cuh). The consumer warps decode them in registers and multiply:
//
//                  one stage of k
//              +---------+---------+
//     32 rows  | warp 0  | warp 2  |      ROW_WARPS = 2 warps down and K_WARPS = 2 across,
//              +---------+---------+      each a span of 128 k wide
//     32 rows  | warp 1  | warp 3  |
//              +---------+---------+
//
// A cluster of SPLIT CTAs shares out a tile's stages. The activations are either RESIDENT, converted by the consumers
// for the CTA's whole part of K while the first weights are on their way, or sent through the ring: prepared by a
// pre-pass, or DIRECT_X, as they lie. Then, if nothing splits K, a CTA goes on to further tiles and its producers run
// ahead. Its results may leave through the ring too (tma_store.cuh), and preparing may overlap with it (overlap.cuh).
//
// Variant is gemmVariant of gemm.go. WEIGHTS_HEADER holds all that depends on the format.
#include "gemm/activations/resident.cuh"
#include "gemm/load/thread_producer.cuh"
#include "gemm/load/tma_producer.cuh"
#include "gemm/mma/mainloop.cuh"

constexpr int CTAS_IN_SM = Variant::CTAsInSM;
constexpr int PRODUCER_REGISTERS = Variant::ProducerRegisters, CONSUMER_REGISTERS = Variant::ConsumerRegisters;
constexpr bool ROUTING_IS_SETTLED = Variant::routingIsSettled;  // see token_tile.cuh

template <bool WITH_MAPS> struct Arguments : Product {};
template <> struct Arguments<true> : Product {
  Maps maps;
};
using Params = Arguments<USES_TMA>;

// Until this returns, a thread may only prefetch from global memory. Behind a settled routing, all that is still being
// written is the activations.
template <bool READS_ACTIVATIONS> INLINE void awaitStart() {
  syncCTA();  // the barriers are ready
  if constexpr (SPLIT > 1) arriveInCluster();
  if constexpr (READS_ACTIVATIONS || !ROUTING_IS_SETTLED) awaitEarlierKernels();
}

// Returns when every CTA of the cluster can take partial sums. If they lie over the ring, they wait for its readers.
INLINE void awaitSplitKSpace() {
  if constexpr (SPLIT > 1) awaitCluster();
  if constexpr (SPLIT > 1 && !OWN_SPLIT_K_SPACE) arriveInCluster(), awaitCluster();
  else if constexpr (!OWN_SPLIT_K_SPACE) syncSome<CONSUMERS>();
}

template <bool WITH_MAPS> INLINE void produce(const Arguments<WITH_MAPS>& p, const Shared& shared, u32 warp) {
  Scheduler scheduler{p};
  Tile first = scheduler.next();
  TileCoord coord(p, first);
  if constexpr (WITH_MAPS) p.maps.prefetch();
  if constexpr (__CUDA_ARCH__ >= 900 && !(ROUTED && RESIDENT))  // those begin to load at once
    forParts(coord.firstLine, p.w, [&](int, u32 firstRow) {
      Weights::prefetch(p.wOf(coord.group()), firstRow, first.firstSpan(), min(first.spans(), p.prefetchSpans));
    });
  awaitStart<!RESIDENT>();
  if constexpr (!WITH_MAPS) fetchTiles(p, shared, scheduler, first, warp);
  else if (warp == 0) requestTiles(p, p.maps, shared, scheduler, first);
  else if constexpr (OVERLAPPED) prepareTheRest(p);
  if constexpr (SPLIT > 1) awaitSplitKSpace();  // a cluster's barrier counts every thread
}

INLINE void finish(Accumulator& sums, Mainloop& mainloop, float factor, const Consumer& me, const Tile& tile) {
  const Product& p = mainloop.p;
  const Shared& shared = mainloop.shared;
  if (STREAM_K && tile.endStage < p.stages) return StreamK{p, me}.storePartial(sums);
  if (STREAM_K && tile.firstStage > 0) StreamK{p, me}.fixUp(sums, tile.firstStage);
  TileCoord coord(p, PERSISTENT ? kept(tile.index) : 0, tile.assignment);
  mainloop.weights.endTile(me, sums.sums);
  if constexpr (BOX_TOKENS > 0) {
    TMAStore::fill(sums, p, shared, me, mainloop.at, coord, factor * Weights::FACTOR);
  } else {
    QuadWriter writer(p, me, coord, factor * Weights::FACTOR);
    awaitSplitKSpace();
    SplitK splitK{me, shared.splitK, rankInCluster(), shared.splitKFilled()};
    splitK.gather(sums, [&](int quad) { writer.write(quad, quadInLines(sums, me, quad)); });
  }
}

// Each expert's bias is read once, and so comes from far away.
INLINE void prefetchBias(const Product& p, const Consumer& me, const TileCoord& coord) {
  if (u32 line = coord.firstLine + me.index; me.index < ROWS && line < p.w.rows) {
    Matrix bias = p.biasOf(coord.expert());
    prefetchToL2(bias.data + rowOfLine(line, p.w.rows) * bias.colStride * (BIAS_TYPE == F32 ? 4 : 2));
  }
}

INLINE void consume(const Product& p, const Shared& shared, const Consumer& me) {
  if (me.index == 0) shared.initBarriers();
  Mainloop mainloop{p, shared, me};
  Scheduler scheduler{p};
  Tile first = scheduler.next();
  awaitStart<true>();
  scheduler.forEachFrom(first, [&](const Tile& tile) {
    auto factor = [&] { return commonFactor(p, ROUTED ? tile.assignment.expert : 0); };
    // A short kernel wants its end prepared early. A long one has no registers for that.
    float early = RESIDENT ? factor() : 0;
    if constexpr (ROUTED && BIAS_TYPE != 0) prefetchBias(p, me, TileCoord(p, tile));
    if constexpr (RESIDENT) mainloop.extremeX = makeResident(p, shared, me, tile);
    Accumulator sums;
    mainloop.addTile(sums, tile);
    finish(sums, mainloop, RESIDENT ? early : factor(), PERSISTENT ? me.afresh() : me, tile);
  });
}

extern "C" __global__ void __launch_bounds__(PRODUCERS + CONSUMERS, CTAS_IN_SM) gemm(const __grid_constant__ Params p) {
  if constexpr (ROUTED && !ROUTING_IS_SETTLED) awaitEarlierKernels();
  // Beside the prepared wgmma plans there is seldom room for a CTA of the next kernel. Admitted early, its CTAs would
  // crowd into the few idle SMs: a pre-pass took 2 to 3 us longer on an H200. Direct plans gain up to 1 us by it.
  if constexpr (!BULK_X || DIRECT_X) admitNextKernel();
  // A kernel that ended without waiting would let later ones overtake the one before it.
  if (Scheduler{p}.idle()) return awaitEarlierKernels();
  Shared shared(p);
  u32 warp = uniform(threadIdx.x / 32);
  if (warp < PRODUCERS / 32) {
    if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    produce(p, shared, warp);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    consume(p, shared, Consumer(warp - PRODUCERS / 32, threadIdx.x));
  }
}
