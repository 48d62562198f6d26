// AWQ weights for gemm.cu: how a stage of them is copied, and how a lane decodes its blocks.
//
// AWQ's words run along the rows, but an MMA wants pairs along k. A transposing ldmatrix gives lane 4g + t halfword g
// of two k, so it owns rows 8(g / 2) + g % 2 + {0, 2, 4, 6}.
#pragma once
#include "tiling.cuh"

struct Weights {
  // A stage holds [k][16 bytes for each warp] of codes, then the scales and zero points of each run of GROUP_BLOCKS.
  static constexpr int CODE_PIECES = STAGE_SPANS * SPAN * ROW_WARPS, RUNS = STAGE_BLOCKS / GROUP_BLOCKS;
  static constexpr int SCALES = 16 * CODE_PIECES, ZEROS = SCALES + RUNS * ROWS * 2, STAGE_BYTES = ZEROS + RUNS * ROWS / 2;
  static constexpr float FACTOR = 1;

  // The XOR spreads the eight k of one matrix over all banks.
  static INLINE u32 codeOffset(u32 k, u32 rowWarp) {
    return 16 * (k * ROW_WARPS + rowWarp ^ k / 32 % 4 ^ (ROW_WARPS > 1 ? k & 4 : 0));
  }

  template <class Mover> static INLINE void fetch(Mover mover, const Operand& w, u32 firstRow, u32 firstSpan) {
    u32 firstK = firstSpan * SPAN;
    forLoaderItems<CODE_PIECES>([&](u32 loader, u32 step) {
      u32 k = loader / ROW_WARPS, rowWarp = loader % ROW_WARPS, row = firstRow + 32 * rowWarp;
      const u32* source = w.data.rowOf<u32>(firstK + k) + row / 8 + step / ROW_WARPS * w.data.rowStride;
      mover.template move<16>(codeOffset(k, rowWarp) ^ codeOffset(step / ROW_WARPS, 0), (const u8*)source,
                              row < w.rows && int(step / ROW_WARPS) < w.k - int(firstK + k));
    });
    fetchRuns<SCALES, 8, 2>(mover, w, w.scales, firstRow, firstK);
    fetchRuns<ZEROS, 32, 4>(mover, w, w.zeros, firstRow, firstK);
  }

  template <int OFFSET, int ROWS_IN_PIECE, int ELEMENT_BYTES, class Mover>
  static INLINE void fetchRuns(Mover mover, const Operand& w, const Matrix& m, u32 firstRow, u32 firstK) {
    constexpr int IN_RUN = ROWS / ROWS_IN_PIECE;
    forLoaderItems<RUNS * IN_RUN>([&](u32 loader, u32 step) {
      u32 piece = loader + step, k = firstK + piece / IN_RUN * GROUP_BLOCKS * 32, row = firstRow + piece % IN_RUN * ROWS_IN_PIECE;
      const u8* source = m.data + k / w.group * m.rowStride * ELEMENT_BYTES + row / ROWS_IN_PIECE * 16ull;
      mover.template move<16>(OFFSET + 16 * piece, source, row < w.rows && k < w.k);
    });
  }

  u32 codes[4][4];  // [octet][pair], with a nibble of each row in each half
  u32 scales[4], zeros[4];

  // Where in a stage a lane finds its first span.
  struct Places {
    u32 codes, scales, zeros;

    INLINE explicit Places(const Worker& me) {
      u32 span = me.kWarp * SPANS, row = (4 * span + me.t) / GROUP_BLOCKS * ROWS + 32 * me.rowWarp;
      codes = kept(codeOffset(span * SPAN + me.lane % 8 / 2 * 32 + me.lane % 2 * 4 + me.lane / 8, me.rowWarp));
      scales = kept(SCALES + 2 * (row + me.g / 2 * 8 + me.g % 2));
      zeros = kept(ZEROS + row / 2 + 2 * me.g);
    }
  };

  // Reads the warp's span i of a stage.
  INLINE Weights(const Places& places, const Operand&, u32 stage, u32, int i) {
    u32 rowsBefore = 4 * i / GROUP_BLOCKS * ROWS;
    u32 zeroNibbles = twice(loadShared<2>(stage + places.zeros + rowsBefore / 2));
    UNROLL for (int r = 0; r < 4; r++) {
      scales[r] = spread(loadShared<2>(stage + places.scales + 2 * (rowsBefore + 2 * r)), 0);
      zeros[r] = raisedNibbles<MMA_TYPE>(zeroNibbles, r);
    }
    UNROLL for (int octet = 0; octet < 4; octet++)
      loadMatrices<true>(codes[octet], stage + places.codes + codeOffset(i * SPAN + 8 * octet, 0));
  }

  INLINE void decode(Octet (&rows)[4], int octet) const {
    UNROLL for (int r = 0; r < 4; r++)
      UNROLL for (int p = 0; p < 4; p++) rows[r].pair[p] = decodeAWQ<MMA_TYPE>(codes[octet][p], r, zeros[r], scales[r]);
  }

  // Trades sums with the lane of the neighbouring g, to end with rows 4g to 4g + 3. The whole warp calls it.
  static INLINE float4 inRowOrder(const Worker& me, float4 v) {
    bool odd = me.g % 2;
    float a = __shfl_xor_sync(ALL_LANES, odd ? v.x : v.z, 4), b = __shfl_xor_sync(ALL_LANES, odd ? v.y : v.w, 4);
    return odd ? float4{a, v.z, b, v.w} : float4{v.x, a, v.y, b};
  }
};
