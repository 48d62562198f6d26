// If K_IN_ORDER: brings a span of FP4 codes into the order in which X lies, for 5 more instructions in each octet.
//
// Lane 4g + t has read block t. It needs byte t of each word of all four blocks, and its octet i then is of block i.
#pragma once
#include "gemm/tiling.cuh"

static_assert(!K_IN_ORDER || !PAIRED && K_WARPS == 1 && !FP8);

struct CodeOrder {
  // In the place of the warp's own codes, as [row][block][g] of 16 bytes. The XOR spreads the stores over all banks.
  u32 written, read;

  static INLINE u32 offset(const Consumer& me, u32 g, u32 block) {
    return me.rowWarp * WARP_ROWS * SPAN / 2 + 128 * block + 16 * (g ^ 2 * block);
  }

  INLINE explicit CodeOrder(const Consumer& me) {
    if constexpr (K_IN_ORDER) written = kept(offset(me, me.g, me.t)), read = kept(offset(me, me.lane % 8, me.lane / 8));
  }

  // Word t has the low nibbles of the four bytes t, and then their high ones: the pairs of an Octet.
  static INLINE uint4 byLane(const u32 (&words)[4]) {
    constexpr u32 LOW = 0x0F0F0F0F;
    u32 low01 = select(words[0], words[1] << 4, LOW), high01 = select(words[0] >> 4, words[1], LOW);
    u32 low23 = select(words[2], words[3] << 4, LOW), high23 = select(words[2] >> 4, words[3], LOW);
    u32 low[] = {permute(low01, low23, 0x5140), permute(low01, low23, 0x7362)};
    u32 high[] = {permute(high01, high23, 0x5140), permute(high01, high23, 0x7362)};
    return {lowHalves(low[0], high[0]), highHalves(low[0], high[0]), lowHalves(low[1], high[1]),
            highHalves(low[1], high[1])};
  }

  // The whole warp calls it.
  INLINE void apply(u32 (&codes)[LANE_ROWS][4], u32 place) const {
    __syncwarp();
    for_unrolled (int r = 0; r < LANE_ROWS; r++) storeShared(place + written + 512 * r, byLane(codes[r]));
    publishToAsyncUnits();  // or a later copy into this buffer could overtake the stores
    __syncwarp();
    for_unrolled (int r = 0; r < LANE_ROWS; r++) loadMatrices<false>(codes[r], place + read + 512 * r);
  }

  // The scales of an octet's block, from the lane that has read them. The whole warp calls it.
  static INLINE u32 scalesOf(int octet, u32 own) { return K_IN_ORDER ? __shfl_sync(ALL_LANES, own, octet, 4) : own; }
};
