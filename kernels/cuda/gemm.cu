// quant.Gemm on tensor cores, as out^T = W @ X^T, for every format and every M.
//
// A CTA owns a tile of ROWS rows of W by TOKENS rows of X. Four loader warps copy packed weights, as they lie in
// memory, into a ring of STAGES stages. The worker warps decode them in registers, exactly, and multiply:
//
//                  one stage of k
//              +---------+---------+
//     32 rows  | warp 0  | warp 2  |      ROW_WARPS = 2 warps down, K_WARPS = 2 across,
//              +---------+---------+      each SPANS spans of 128 k wide
//     32 rows  | warp 1  | warp 3  |
//              +---------+---------+
//
// A cluster of SPLIT CTAs shares out a tile's stages. The activations are either RESIDENT, converted by the workers
// for the CTA's whole part of K while the first weights are on their way, or staged by stage.cu and sent through the
// ring. In the second case, if nothing splits K, a CTA goes on to further tiles and its loaders run ahead.
#include "tiling.cuh"
#include WEIGHTS_HEADER
#include "results.cuh"

// Shared memory: the ring's activations or the resident ones, the ring's weights, the inbox if it is small enough
// to have a place of its own, and the barriers. plan.go adds up the same.
constexpr int X_STAGE_BYTES = STAGE_SPANS * X_SPAN_BYTES;
constexpr int RING_BYTES = STAGES * WEIGHT_STAGE_BYTES;
constexpr bool PERSISTENT = Inbox::PARTS == 1 && !RESIDENT;
static_assert(Weights::STAGE_BYTES <= WEIGHT_STAGE_BYTES && Inbox::BYTES == INBOX_BYTES);

struct Shared {
  u32 x, weights, inbox, barriers;

  INLINE explicit Shared(const Product& p) {
    extern __shared__ __align__(1024) u8 memory[];
    x = sharedAddress(memory);
    weights = x + (RESIDENT ? ceilDiv(p.stages, SPLIT) : STAGES) * X_STAGE_BYTES;
    inbox = OWN_INBOX ? weights + RING_BYTES : x;
    barriers = max(weights + RING_BYTES, inbox + Inbox::BYTES);
  }

  INLINE Barrier full(u32 slot) const { return {barriers + 8 * slot}; }
  INLINE Barrier empty(u32 slot) const { return {barriers + 8 * (STAGES + slot)}; }
  INLINE Barrier inboxFilled() const { return {barriers + 16 * STAGES}; }
};

// A place in the ring, and the parity of the lap.
struct Cursor {
  u32 slot = 0, lap = 0;

  INLINE void advance() {
    if (++slot == STAGES) slot = 0, lap ^= 1;
  }
};

struct Tile {
  u32 batch, firstRow, tokenTile, rank, firstStage, endStage;

  // Tiles run through 8 token tiles before the next rows, so that those in flight share their operands in L2.
  INLINE Tile(const Product& p, u32 index) : rank(blockIdx.x % SPLIT) {
    u32 inBatch = p.rowTiles * p.tokenTiles;
    batch = index / inBatch, index %= inBatch;
    u32 band = index / (8 * p.rowTiles) * 8, width = min(8, p.tokenTiles - band);
    index -= band * p.rowTiles;
    firstRow = index / width * ROWS, tokenTile = band + index % width;
    firstStage = rank * p.stages / SPLIT, endStage = (rank + 1) * p.stages / SPLIT;
  }

  INLINE u32 firstToken() const { return tokenTile * TOKENS; }
};

// Calls visit for each tile of this CTA, once global memory may be touched. `prepare` sees the first one before that.
template <class Prepare, class Visit> INLINE void forTiles(const Product& p, Prepare prepare, Visit visit) {
  u32 index = blockIdx.x / SPLIT;
  Tile tile(p, index);
  prepare(tile);
  awaitEarlierKernels();
  while (true) {
    visit(tile);
    index += gridDim.x;
    if (!PERSISTENT || index >= p.batches * p.rowTiles * p.tokenTiles) return;
    tile = Tile(p, index);
  }
}

constexpr bool BULK_X = !RESIDENT && WGMMA, GATHERS = SCALE_UNIT == 1;

INLINE void load(const Product& p, const Shared& shared) {
  Cursor at;
  auto prefetch = [&](const Tile& tile) {
    if constexpr (__CUDA_ARCH__ >= 900)
      _Pragma("unroll 1") for (u32 stage = tile.firstStage; stage < min(tile.endStage, tile.firstStage + PREFETCH); stage++)
        Weights::fetch(PrefetchStage{}, p.wOf(tile.batch), tile.firstRow, stage * STAGE_SPANS);
  };
  forTiles(p, prefetch, [&](const Tile& tile) {
    Operand w = p.wOf(tile.batch);
    _Pragma("unroll 1") for (u32 stage = tile.firstStage; stage < tile.endStage; stage++, at.advance()) {
      const u8* x = p.staged + (u64(tile.batch * p.tokenTiles + tile.tokenTile) * p.stages + stage) * X_STAGE_BYTES;
      u32 xPlace = shared.x + at.slot * X_STAGE_BYTES;
      Barrier full = shared.full(at.slot);
      shared.empty(at.slot).await(at.lap ^ 1);
      if constexpr (BULK_X) {
        if (threadIdx.x == 0) full.copyBulk(xPlace, x, X_STAGE_BYTES);
      } else if constexpr (!RESIDENT) {
        forLoaderItems<X_STAGE_BYTES / 16>(
            [&](u32 loader, u32 step) { copyAsync<16>(xPlace + 16 * loader + 16 * step, x + 16 * loader + 16 * step, true); });
      }
      Weights::fetch(CopyToStage{shared.weights + at.slot * WEIGHT_STAGE_BYTES}, w, tile.firstRow, stage * STAGE_SPANS);
      full.arriveAfterCopies();
      if constexpr (GATHERS) full.arrive();
    }
  });
  if constexpr (LATE) admitNextKernel();
  awaitOwnCopies();
  if constexpr (!OWN_INBOX && SPLIT > 1) syncCluster();
}

INLINE void makeResident(const Product& p, const Shared& shared, const Worker& me, const Tile& tile) {
#ifdef READS_ACTIVATIONS
  Operand x = p.xOf(tile.batch);
  u32 spans = (tile.endStage - tile.firstStage) * STAGE_SPANS;
  ActivationShare next;
  next.load(x, tile.firstToken(), tile.firstStage * STAGE_SPANS, spans, me.index);
  _Pragma("unroll 1") for (u32 index = me.index; index - me.lane < spans * ActivationShare::IN_SPAN; index += WORKERS) {
    ActivationShare share = next;
    next.load(x, tile.firstToken(), tile.firstStage * STAGE_SPANS, spans, index + WORKERS);
    share.store([&](u32 offset, uint4 chunk) { storeShared(shared.x + offset, chunk); });
  }
  if constexpr (WGMMA) publishToTensorCores();
  syncSome<WORKERS>();
#endif
}

INLINE void multiply(Accumulator& sums, Cursor& at, const Product& p, const Shared& shared, const Worker& me, const Tile& tile) {
  auto release = [&](u32 slot, bool wanted = true) {
    __syncwarp();
    shared.empty(slot).arrive(wanted & (me.lane == 0));
  };
  // wgmma reads the ring's activations until some time after the stage's last instruction.
  constexpr bool RELEASE_LATE = BULK_X;
  Weights::Places places(me);
  u32 myX = Accumulator::origin(me, shared.x + me.kWarp * SPANS * X_SPAN_BYTES), previous = 0;
  _Pragma("unroll 1") for (u32 stage = tile.firstStage; stage < tile.endStage; stage++, at.advance()) {
    u32 x = myX + (RESIDENT ? stage - tile.firstStage : at.slot) * X_STAGE_BYTES;
    shared.full(at.slot).await(at.lap);
    UNROLL for (int i = 0; i < SPANS; i++) {
      Weights weights(places, p.w, shared.weights + at.slot * WEIGHT_STAGE_BYTES, stage * STAGE_SPANS, i);
      UNROLL for (int octet = 0; octet < 4; octet++) {
        Octet rows[4];
        weights.decode(rows, octet);
        sums.add(rows, x + i * X_SPAN_BYTES, octet);
        sums.awaitAllButLast();
        if (RELEASE_LATE && i == 0 && octet == 0) release(previous, stage > tile.firstStage);
      }
    }
    previous = at.slot;
    if constexpr (!RELEASE_LATE) release(at.slot);
  }
  sums.awaitAll();
  if constexpr (RELEASE_LATE) release(previous);
}

INLINE void finish(const Accumulator& sums, float factor, const Product& p, const Shared& shared, const Worker& me, const Tile& tile) {
  if constexpr (Inbox::PARTS == 1) {
    QuadWriter writer(p, tile.batch, tile.firstRow + 32 * me.rowWarp + 4 * me.g, factor);
    sums.forTokens(me, [&](u32 token, float4 v) {
      v = Weights::inRowOrder(me, v);
      if (TOKENS >= 8 || token < TOKENS) writer.write(tile.firstToken() + token, v);
    });
  } else {
    // An inbox that lies over the ring must wait until every warp that works there is done.
    if constexpr (!OWN_INBOX && SPLIT > 1) syncCluster();
    else if constexpr (!OWN_INBOX) syncSome<WORKERS>();
    Inbox inbox{shared.inbox, shared.inboxFilled(), tile.rank, min(TOKENS, p.x.rows - tile.firstToken())};
    inbox.send(me, sums);
    inbox.receive(me, [&](u32 token, u32 row, float4 v) {
      QuadWriter(p, tile.batch, tile.firstRow + row, factor).write(tile.firstToken() + token, v);
    });
  }
}

INLINE void work(const Product& p, const Shared& shared, const Worker& me) {
  Cursor at;
  if constexpr (LATE) admitNextKernel();
  forTiles(p, [](const Tile&) {}, [&](const Tile& tile) {
    float factor = p.factor() * Weights::FACTOR;
    makeResident(p, shared, me, tile);
    Accumulator sums;
    multiply(sums, at, p, shared, me, tile);
    finish(sums, factor, p, shared, me, tile);
  });
}

extern "C" __global__ void __launch_bounds__(LOADERS + WORKERS, CTAS_IN_SM) gemm(const __grid_constant__ Product p) {
  if constexpr (!LATE) admitNextKernel();
  Shared shared(p);
  if (threadIdx.x < STAGES) {
    shared.full(threadIdx.x).init(LOADERS * (1 + GATHERS) + BULK_X);
    shared.empty(threadIdx.x).init(WORKERS / 32);
    if (SPLIT > 1 && threadIdx.x == 0) shared.inboxFilled().init(1);
    if constexpr (SPLIT > 1 || BULK_X) publishBarriersToCluster();
  }
  __syncthreads();
  if constexpr (SPLIT > 1) syncCluster();

  // The shuffle tells the compiler that a warp's lanes agree, so addresses can stay in uniform registers.
  u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp < LOADERS / 32) {
    if constexpr (WORKER_REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
    load(p, shared);
  } else {
    if constexpr (WORKER_REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WORKER_REGISTERS));
    work(p, shared, Worker(warp - LOADERS / 32));
  }
}
