// Which rows of X and of the results a tile of TOKENS tokens stands for, and whose weights they meet.
//
//   BATCHED   consecutive rows of one batch
//   SORTED    slots of one expert, from sort_slots.cu; the results are in that sorted order, padding included
//   PER_SLOT  one slot, which needs no sorting; the results are in the order of the slots
//
// The first kernel after the sorting, or after the router if there is none, admits the next only once its own wait is
// over. For those that follow it the routing is therefore settled: they may read it before they wait.
#pragma once
#include "gemm/product.cuh"

constexpr int SCHEDULE = Variant::Schedule, TOKENS = Variant::Tokens;
constexpr bool ROUTED = SCHEDULE != BATCHED;

INLINE Assignment assignmentOf(const Product& p, u32 tokenTile) {
  if constexpr (SCHEDULE == BATCHED) return {};
  if constexpr (SCHEDULE == SORTED) return p.sorted.tiles[tokenTile];
  int expert = p.routing.expertOf(tokenTile);
  return {u32(max(expert, 0)), expert >= 0};
}

struct TokenTile {
  u32 batch, tokenTile;
  Assignment assignment;

  INLINE u32 expert() const { return ROUTED ? assignment.expert : 0; }
  INLINE u32 group() const { return ROUTED ? assignment.expert : batch; }
  INLINE u32 firstToken() const { return tokenTile * TOKENS; }
  INLINE u32 endToken(const Product& p) const {
    return ROUTED ? firstToken() + assignment.tokens : min(firstToken() + TOKENS, p.x.rows);
  }

  // Of a token in the tile. Its row may be anything if it is past the end.
  INLINE bool has(const Product& p, u32 token) const {
    return ROUTED ? token < assignment.tokens : firstToken() + token < p.x.rows;
  }
  INLINE u32 xRow(const Product& p, u32 token) const {
    u32 row = firstToken() + token;
    if constexpr (SCHEDULE == SORTED) return p.slotsInXRow ? p.sorted.slotOfRow[row] / p.slotsInXRow : row;
    return ROUTED ? row / p.slotsInXRow : row;
  }
};

// The routing's weight for a row of the results. A dense product has its XFactors in their place.
INLINE float weightOfToken(const Product& p, u32 token) {
  if constexpr (!ROUTED) return p.routing.weights.at<float>(token, 0);
  return SCHEDULE == SORTED ? p.sorted.weightOfRow[token] : p.routing.weightOf(token);
}
