// AWQ weights for gemm.cu: how a stage of them is copied, and how a lane decodes its blocks.
//
// AWQ's words run along the rows, but an MMA wants pairs along k. A transposing ldmatrix gives lane 4g + t halfword g
// of two k, so it owns rows 8(g / 2) + g % 2 + {0, 2, 4, 6} of a strip of 32. With two rows to a lane, two warps
// read each strip, and take half of those rows each.
#pragma once
#include "tiling.cuh"

struct Weights : WeightsBase {
  static constexpr bool CONSECUTIVE_ROWS = false;
  static constexpr int STRIPS = ROWS / 32, WARPS_IN_STRIP = 4 / LANE_ROWS;
  // A stage holds [k][16 bytes for each strip] of codes, then the scales and zero points of each run of GROUP_BLOCKS.
  static constexpr int CODE_PIECES = STAGE_SPANS * SPAN * STRIPS, RUNS = STAGE_BLOCKS / GROUP_BLOCKS;
  static constexpr int SCALES = 16 * CODE_PIECES, ZEROS = SCALES + RUNS * ROWS * 2,
                       STAGE_BYTES = ZEROS + RUNS * ROWS / 2;

  // The XOR spreads the eight k of one matrix over all banks. A tensor map makes them neighbours instead.
  static INLINE u32 offsetOf(u32 k, u32 strip) {
    if constexpr (MAPPED)
      return swizzled<16 * STRIPS>(16 * ((k / 32 + (k & 4) + k % 4 * 8 + k % 32 / 8 * 32) * STRIPS + strip));
    return 16 * (k * STRIPS + strip ^ k / 32 % 4 ^ (STRIPS > 1 ? k & 4 : 0));
  }

  static INLINE void fetch(u32 stage, const Operand& w, u32 firstRow, u32 firstSpan) {
    u32 firstK = firstSpan * SPAN;
    forLoaderItems<CODE_PIECES>([&](u32 loader, u32 step) {
      u32 k = loader / STRIPS, strip = loader % STRIPS, row = firstRow + 32 * strip;
      const u32* source = w.data.rowOf<u32>(firstK + k) + row / 8 + step / STRIPS * w.data.rowStride;
      copyAsync<16>(stage + (offsetOf(k, strip) ^ offsetOf(step / STRIPS, 0)), (const u8*)source,
                    row < w.rows && int(step / STRIPS) < w.k - int(firstK + k));
    });
    fetchRuns<SCALES, 8, 2>(stage, w, w.scales, firstRow, firstK);
    fetchRuns<ZEROS, 32, 4>(stage, w, w.zeros, firstRow, firstK);
  }

  template <int OFFSET, int ROWS_IN_PIECE, int ELEMENT_BYTES>
  static INLINE void fetchRuns(u32 stage, const Operand& w, const Matrix& m, u32 firstRow, u32 firstK) {
    constexpr int IN_RUN = ROWS / ROWS_IN_PIECE;
    forLoaderItems<RUNS * IN_RUN>([&](u32 loader, u32 step) {
      u32 piece = loader + step, k = firstK + piece / IN_RUN * GROUP_BLOCKS * 32,
          row = firstRow + piece % IN_RUN * ROWS_IN_PIECE;
      const u8* source = m.data + k / w.group * m.rowStride * ELEMENT_BYTES + row / ROWS_IN_PIECE * 16ull;
      copyAsync<16>(stage + OFFSET + 16 * piece, source, row < w.rows && k < w.k);
    });
  }

  static INLINE void request(u32 stage, Barrier full, const WeightMaps& maps, u32 firstRow, u32 span, u32 group) {
    maps.codes.load<5>(stage, full, firstRow / 8, 4 * span);
    maps.scales.load(stage + SCALES, full, firstRow / 2, span * SPAN / group);
    maps.zeros.load(stage + ZEROS, full, firstRow / 8, span * SPAN / group);
  }

  static INLINE void prefetch(const Operand& w, u32 firstRow, u32 firstSpan, u32 spans) {
    u32 rows = min(ROWS, w.rows - firstRow), firstK = firstSpan * SPAN, count = min(spans * SPAN, w.k - firstK);
    u32 firstGroup = firstK / w.group, groups = (firstK + count - 1) / w.group + 1 - firstGroup;
    prefetchRuns(w.scales.rowOf<u16>(firstGroup) + firstRow, 2 * w.scales.rowStride, groups, 2 * rows);
    prefetchRuns(w.zeros.rowOf<u32>(firstGroup) + firstRow / 8, 4 * w.zeros.rowStride, groups, rows / 2);
    prefetchRuns(w.data.rowOf<u32>(firstK) + firstRow / 8, 4 * w.data.rowStride, count, rows / 2);
  }

  u32 codeOffset, scaleOffset, zeroOffset, firstNibble;
  u32 codes[4][4];  // [octet][pair], with a nibble of each row in each half
  u32 scales[LANE_ROWS], zeros[LANE_ROWS];

  INLINE explicit Weights(const Worker& me) : firstNibble(me.rowWarp % WARPS_IN_STRIP * 2) {
    u32 strip = me.rowWarp / WARPS_IN_STRIP, row = (4 * me.kWarp + me.t) / GROUP_BLOCKS * ROWS + 32 * strip;
    codeOffset = kept(offsetOf(me.kWarp * SPAN + me.lane % 8 / 2 * 32 + me.lane % 2 * 4 + me.lane / 8, strip));
    scaleOffset = kept(SCALES + 2 * (row + me.g / 2 * 8 + me.g % 2 + 2 * firstNibble));
    zeroOffset = kept(ZEROS + row / 2 + 2 * me.g);
  }

  INLINE void read(u32 stage, u32) {
    u32 nibbles = twice(loadShared<2>(stage + zeroOffset));
    for_unrolled (int r = 0; r < LANE_ROWS; r++) scales[r] = loadShared<2>(stage + scaleOffset + 4 * r);
    for_unrolled (int octet = 0; octet < 4; octet++)
      loadMatrices<true>(codes[octet], stage + codeOffset + offsetOf(8 * octet, 0));
    for_unrolled (int r = 0; r < LANE_ROWS; r++) zeros[r] = raisedNibbles<MMA_TYPE>(nibbles, firstNibble + r);
  }

  template <bool> INLINE Octet decode(int row, int octet) const {
    Octet v;
    for_unrolled (int p = 0; p < 4; p++)
      v.pair[p] = decodeAWQ<MMA_TYPE>(codes[octet][p], firstNibble + row, zeros[row], spread(scales[row], 0));
    return v;
  }

  static INLINE u32 quadRow(const Worker& me) {
    return LANE_ROWS == 4 ? WeightsBase::quadRow(me) : me.rowWarp / 2 * 32 + me.g / 2 * 8 + me.rowWarp % 2 * 4;
  }

  // The rows of neighbouring g alternate. With four rows to a lane, the two still have to trade.
  static INLINE float4 inOrder(const Worker& me, float4 v) {
    if constexpr (LANE_ROWS == 2) return {v.x, v.z, v.y, v.w};
    bool odd = me.g % 2;
    float a = __shfl_xor_sync(ALL_LANES, odd ? v.x : v.z, 4), b = __shfl_xor_sync(ALL_LANES, odd ? v.y : v.w, 4);
    return odd ? float4{a, v.z, b, v.w} : float4{v.x, a, v.y, b};
  }
};
