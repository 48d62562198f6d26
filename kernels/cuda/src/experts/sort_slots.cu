// Sorts a routing's slots by expert into tiles of tokens. Every CTA counts all slots, and then places its own run of
// them, so none waits for another. The order within an expert varies from call to call, but no result depends on it.
#include "common/reduce.cuh"
#include "experts/routing.cuh"

constexpr int THREADS = Variant::threads, MOST_EXPERTS = Variant::mostExperts, IN_FLIGHT = 4;

struct Params {
  Routing routing;
  SortedSlots sorted;
  u32 tileTokens, mostTiles, slotsInCTA;
};

extern "C" __global__ void __launch_bounds__(THREADS) sort_slots(const __grid_constant__ Params p) {
  __shared__ u32 before[MOST_EXPERTS], fromHereOn[MOST_EXPERTS];
  const Routing& routing = p.routing;
  u32 firstSlot = blockIdx.x * p.slotsInCTA, endSlot = min(firstSlot + p.slotsInCTA, routing.slots);
  for_rolled (u32 expert = threadIdx.x; expert < routing.experts; expert += THREADS)
    before[expert] = fromHereOn[expert] = 0;
  __syncthreads();
  beginKernel();

  for_rolled (u32 slot = threadIdx.x; slot < routing.slots; slot += IN_FLIGHT * THREADS) {
    int experts[IN_FLIGHT];
    for_unrolled (int i = 0; i < IN_FLIGHT; i++)
      experts[i] = slot + i * THREADS < routing.slots ? routing.expertOf(slot + i * THREADS) : -1;
    for_unrolled (int i = 0; i < IN_FLIGHT; i++)
      if (experts[i] >= 0) atomicAdd((slot + i * THREADS < firstSlot ? before : fromHereOn) + experts[i], 1);
  }
  __syncthreads();

  u32 tiles = 0, (&nextRow)[MOST_EXPERTS] = before;
  for_rolled (u32 expert = threadIdx.x; expert - threadIdx.x < routing.experts; expert += THREADS) {
    u32 slots = expert < routing.experts ? before[expert] + fromHereOn[expert] : 0;
    u32 ownTiles = ceilDiv(slots, p.tileTokens), firstTile = sumBefore(ownTiles, tiles);
    if (slots > 0) nextRow[expert] += firstTile * p.tileTokens;
    for_rolled (u32 tile = blockIdx.x; tile < ownTiles; tile += gridDim.x)
      p.sorted.tiles[firstTile + tile] = {expert, min(p.tileTokens, slots - tile * p.tileTokens)};
  }
  for_rolled (u32 tile = tiles + threadInGrid(); tile < p.mostTiles; tile += threadsInGrid()) p.sorted.tiles[tile] = {};
  if (threadInGrid() == 0) *p.sorted.tileCount = tiles;
  __syncthreads();

  for_rolled (u32 slot = firstSlot + threadIdx.x; slot < endSlot; slot += THREADS) {
    int expert = routing.expertOf(slot);
    if (expert < 0) continue;
    u32 row = atomicAdd(nextRow + expert, 1);
    p.sorted.rowOfSlot[slot] = row, p.sorted.slotOfRow[row] = slot;
    if (p.sorted.weightOfRow) p.sorted.weightOfRow[row] = routing.weightOf(slot);
  }
}
