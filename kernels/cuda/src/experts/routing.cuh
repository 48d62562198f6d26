// quant.Routing on the device, and what sort_slots.cu makes of it.
#pragma once
#include "common/matrix.cuh"

struct Routing {
  Matrix ids, weights, indices;  // the last is the Map, which a Mask has become too
  const int* tokens;
  u32 slots, experts;

  // -1 for an empty slot.
  INLINE int expertOf(u32 slot) const {
    u32 token = slot / ids.cols, t = slot % ids.cols;
    u64 id = ids.dtype == I64 ? ids.at<i64>(token, t) : ids.at<int>(token, t);
    if (indices.data) id = id < indices.cols ? indices.at<int>(0, id) : -1;
    return id < experts && (!tokens || int(token) < *tokens) ? int(id) : -1;
  }

  INLINE float weightOf(u32 slot) const { return weights.getAny(slot / ids.cols, slot % ids.cols); }
};

// Whose a tile of tokens is, and how many of its rows are in use.
struct Assignment {
  u32 expert : 23, tokens : 9;
};

// The slots in the order of their experts, each of which begins a new tile. Rows of padding hold anything.
struct SortedSlots {
  Assignment* tiles;  // those from tileCount on have no tokens
  u32* tileCount;
  u32 *rowOfSlot, *slotOfRow;
  float* weightOfRow;  // optional
};
