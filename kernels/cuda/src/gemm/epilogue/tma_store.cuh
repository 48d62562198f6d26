// Sends a tile's results through the ring, so that the consumers go on to the next tile while they are stored.
//
// The results take the place of the activations in the buffers after the tile's last stage, BOX_TOKENS tokens to a
// buffer. The producer lends such a buffer by calling it full, and the consumers release it with the results in it.
// When it comes round again, the tensor memory accelerator stores them.
#pragma once
#include "gemm/epilogue/thread_store.cuh"
#include "gemm/load/ring.cuh"

constexpr int BOX_TOKENS = Variant::boxTokens;  // 0 where the consumers store their own results

// The weights of a tile's tokens, spread over a warp: a load for each result would wait for the store before it.
struct TokenWeights {
  float held[ceilDiv(TOKENS, 32)];

  INLINE TokenWeights(const Product& p, const TileCoord& coord) {
    if constexpr (WEIGHTED)
      for_unrolled (int i = 0; i < ceilDiv(TOKENS, 32); i++)
        held[i] = weightOfToken(p, min(coord.firstToken() + 32 * i + threadIdx.x % 32, coord.endToken(p) - 1));
  }

  // Of the tile's token `first + step`, where `first + step % 8` is below 8. The whole warp calls it.
  INLINE float operator()(u32 first, int step) const {
    if constexpr (WEIGHTED) return __shfl_sync(ALL_LANES, held[step / 32], first + step % 32);
    return 1;
  }
};

struct TMAStore {
  // A buffer holds boxes of 128 bytes for each token.
  static constexpr int BOXES = ROWS / LINES_IN_COLUMN * RESULT_BYTES / 128, BOX_BYTES = BOX_TOKENS * 128;
  static_assert(BOX_TOKENS % 8 == 0 && BOXES * BOX_BYTES <= X_STAGE_BYTES);

  u32 lent = 0;     // a bit for each buffer
  u32 token, line;  // in lane b: where the results in buffer b belong

  INLINE void lend(const Shared& shared, u32 buffer, u32 firstToken, u32 firstLine) {
    lent |= 1 << buffer;
    if (threadIdx.x == buffer) token = firstToken, line = firstLine;
    if (elected()) awaitOwnBoxes(), shared.full(buffer).arrive();
  }

  // Begins to store the results that a released buffer holds, if any.
  INLINE void send(const TensorMap& map, const Shared& shared, u32 buffer) {
    if (!(lent >> buffer & 1)) return;
    lent ^= 1 << buffer;
    u32 firstToken = __shfl_sync(ALL_LANES, token, buffer);
    u32 word = __shfl_sync(ALL_LANES, line, buffer) / (4 * LINES_IN_COLUMN / RESULT_BYTES);
    if (elected())
      for_unrolled (int box = 0; box < BOXES; box++)
        map.store(shared.x + buffer * X_STAGE_BYTES + box * BOX_BYTES, word + 32 * box, firstToken);
  }

  // All consumers call it.
  template <int BOX = BOX_TOKENS> static INLINE void fill(Accumulator& sums, const Product& p, const Shared& shared,
                                                          const Consumer& me, Cursor& at, const TileCoord& coord,
                                                          float factor) {
    static_assert(TOKENS % BOX == 0);
    constexpr int BUFFERS = TOKENS / BOX, QUADS_IN_BUFFER = Accumulator::QUADS / BUFFERS;
    // Pairs of lines are stored as they are, which saves trading them for quads.
    constexpr bool PAIRS = BOX > 0 && LANE_ROWS == 2 && Weights::CONSECUTIVE_LINES;
    u32 line = PAIRS ? WARP_ROWS * me.rowWarp + 2 * me.g : Weights::quadLine(me);
    u32 byte = line / LINES_IN_COLUMN * RESULT_BYTES;
    Epilogue<PAIRS ? 2 : 4> epilogue(p, coord.expert(), coord.firstLine + line, factor);
    TokenWeights weights(p, coord);
    auto firstToken = [&] { return PAIRS ? 2 * me.t : Accumulator::firstToken(me); };
    for_unrolled (int buffer = 0; buffer < BUFFERS; buffer++, at.advance(p)) {
      if (buffer * BOX >= widthOf(coord.assignment)) break;
      auto placeOf = [&](int tokenStep) {
        u32 token = firstToken() + tokenStep % 8;
        u32 box = shared.x + at.buffer * X_STAGE_BYTES + byte / 128 * BOX_BYTES;
        return box + swizzled<128>(token * 128 + byte % 128) + tokenStep % BOX / 8 * 8 * 128;
      };
      shared.full(at.buffer).await(at.lap);
      for_unrolled (int i = 0; i < QUADS_IN_BUFFER; i++) {
        int quad = buffer * QUADS_IN_BUFFER + i, step = Accumulator::tokenStep(quad);
        if constexpr (PAIRS) {
          float4 v = sums.quad(quad);
          storeShared(placeOf(step), epilogue({v.x, v.z}, weights(firstToken(), step)));
          storeShared(placeOf(step + 1), epilogue({v.y, v.w}, weights(firstToken(), step + 1)));
        } else {
          storeShared(placeOf(step), epilogue(quadInLines(sums, me, quad), weights(firstToken(), step)));
        }
      }
      publishToAsyncUnits();
      shared.empty(at.buffer).arrive();
    }
  }
};
