// AWQ weights for gemm.cu: how a stage of them is copied, and how a lane decodes its blocks.
//
// AWQ's words run along the rows, but an MMA wants pairs along k. A transposing ldmatrix gives lane 4g + t halfword g
// of two k, which holds rows 8(g / 2) + g % 2 + {0, 2, 4, 6} of a strip of 32. If a lane takes fewer than those four,
// several warps read each strip. With two PARTS, a lane takes the same rows of a gate strip and of its up strip.
//
// ldmatrix takes any eight k. Where a span has one scale, they are consecutive. Otherwise lane t gets those of block t.
#pragma once
#include "formats/awq.cuh"
#include "gemm/tiling.cuh"

constexpr int GROUP_BLOCKS = Variant::groupBlocks;
constexpr bool SPLIT_SCALES = Variant::splitScales;  // they are fp16, and MMA_TYPE is bf16
static_assert((!PAIRED || PAIRING != RUNS_16) && K_IN_ORDER == (GROUP_BLOCKS == 4) && (K_IN_ORDER || !USES_TMA));

struct Weights : WeightsBase {
  static constexpr bool CONSECUTIVE_LINES = false, HAS_ZEROS = true;
  static constexpr int STRIPS = PART_ROWS / 32, NIBBLES = LANE_ROWS / PARTS, WARPS_IN_STRIP = 4 / NIBBLES;
  // A part has [k][16 bytes for each strip] of codes, and the scales and zero points of each run of GROUP_BLOCKS.
  static constexpr int CODE_VECTORS = STAGE_SPANS * SPAN * STRIPS, RUNS = STAGE_BLOCKS / GROUP_BLOCKS;
  static constexpr int ALIGNMENT = USES_TMA ? 128 : 16, CODE_PITCH = 16 * CODE_VECTORS;
  static constexpr int SCALE_PITCH = ceilDiv(RUNS * PART_ROWS * 2, ALIGNMENT) * ALIGNMENT,
                       ZERO_PITCH = ceilDiv(RUNS * PART_ROWS / 2, ALIGNMENT) * ALIGNMENT;
  static constexpr int SCALES = PARTS * CODE_PITCH, ZEROS = SCALES + PARTS * SCALE_PITCH,
                       STAGE_BYTES = ZEROS + PARTS * ZERO_PITCH, COPIED_BYTES = SCALES + RUNS * ROWS * 5 / 2;

  // The XOR spreads the eight k of one matrix over all banks.
  static INLINE u32 offsetOf(u32 k, u32 strip) {
    if constexpr (K_IN_ORDER) return swizzled<16 * STRIPS>(16 * (k * STRIPS + strip));
    return 16 * (k * STRIPS + strip ^ k / 32 % 4 ^ (STRIPS > 1 ? k & 4 : 0));
  }

  static INLINE void fetch(u32 place, int part, const Operand& w, u32 firstRow, u32 firstSpan) {
    u32 firstK = firstSpan * SPAN;
    forProducerItems<CODE_VECTORS>([&](u32 producer, u32 step) {
      u32 k = producer / STRIPS, strip = producer % STRIPS, row = firstRow + 32 * strip;
      const u32* source = w.data.rowOf<u32>(firstK + k) + row / 8 + step / STRIPS * w.data.rowStride;
      copyAsync<16>(place + part * CODE_PITCH + (offsetOf(k, strip) ^ offsetOf(step / STRIPS, 0)), (const u8*)source,
                    row < w.rows && int(step / STRIPS) < w.k - int(firstK + k));
    });
    fetchRuns<8, 2>(place + SCALES + part * SCALE_PITCH, w, w.scales, firstRow, firstK);
    fetchRuns<32, 4>(place + ZEROS + part * ZERO_PITCH, w, w.zeros, firstRow, firstK);
  }

  template <int ROWS_IN_VECTOR, int ELEMENT_BYTES>
  static INLINE void fetchRuns(u32 place, const Operand& w, const Matrix& m, u32 firstRow, u32 firstK) {
    constexpr int IN_RUN = PART_ROWS / ROWS_IN_VECTOR;
    forProducerItems<RUNS * IN_RUN>([&](u32 producer, u32 step) {
      u32 vector = producer + step, k = firstK + vector / IN_RUN * GROUP_BLOCKS * 32,
          row = firstRow + vector % IN_RUN * ROWS_IN_VECTOR;
      const u8* source = m.data + k / w.group * m.rowStride * ELEMENT_BYTES + row / ROWS_IN_VECTOR * 16ull;
      copyAsync<16>(place + 16 * vector, source, row < w.rows && k < w.k);
    });
  }

  static INLINE void request(u32 place, int part, Barrier full, const WeightMaps& maps, u32 firstRow, u32 span,
                             u32 group) {
    maps.codes.load(place + part * CODE_PITCH, full, firstRow / 8, span * SPAN);
    u32 index = group == SPAN ? span : span * SPAN / group;  // dividing is a third of a producer's work
    maps.scales.load(place + SCALES + part * SCALE_PITCH, full, firstRow / 2, index);
    maps.zeros.load(place + ZEROS + part * ZERO_PITCH, full, firstRow / 8, index);
  }

  static INLINE void prefetch(const Operand& w, u32 firstRow, u32 firstSpan, u32 spans) {
    u32 rows = min(PART_ROWS, w.rows - firstRow), firstK = firstSpan * SPAN, count = min(spans * SPAN, w.k - firstK);
    u32 firstGroup = firstK / w.group, groups = (firstK + count - 1) / w.group + 1 - firstGroup;
    prefetchRuns(w.scales.rowOf<u16>(firstGroup) + firstRow, 2 * w.scales.rowStride, groups, 2 * rows);
    prefetchRuns(w.zeros.rowOf<u32>(firstGroup) + firstRow / 8, 4 * w.zeros.rowStride, groups, rows / 2);
    prefetchRuns(w.data.rowOf<u32>(firstK) + firstRow / 8, 4 * w.data.rowStride, count, rows / 2);
  }

  u32 codeOffset, scaleOffset, zeroOffset, firstNibble;
  u32 codes[4][4];  // [octet][pair], with a nibble of each line in each half
  u32 scales[LANE_ROWS], zeros[LANE_ROWS];

  INLINE Weights(const Operand&, const Consumer& me) : firstNibble(me.rowWarp % WARPS_IN_STRIP * NIBBLES) {
    u32 strip = me.rowWarp / WARPS_IN_STRIP, row = (4 * me.kWarp + me.t) / GROUP_BLOCKS * PART_ROWS + 32 * strip;
    u32 k = K_IN_ORDER ? me.lane : me.lane % 8 / 2 * 32 + me.lane % 2 * 4 + me.lane / 8;
    codeOffset = kept(offsetOf(me.kWarp * SPAN + k, strip));
    scaleOffset = kept(SCALES + 2 * (row + me.g / 2 * 8 + me.g % 2 + 2 * firstNibble));
    zeroOffset = kept(ZEROS + row / 2 + 2 * me.g);
  }

  // Two parts become one, whose halfwords have the lane's byte of the gate's and then that of the up's.
  INLINE u32 merged(u32 gate, u32 up) const { return permute(gate, up, 0x6240 + firstNibble / 2 * 0x1111); }
  INLINE u32 nibbleOf(int line) const {
    return PARTS == 1 ? firstNibble + line : firstNibble % 2 + line % 2 * 2 + line / 2;
  }

  INLINE void read(u32 place, u32) {
    u32 nibbles = twice(loadShared<2>(place + zeroOffset));
    if constexpr (PARTS > 1) nibbles = merged(nibbles, twice(loadShared<2>(place + zeroOffset + ZERO_PITCH)));
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      scales[r] = loadShared<2>(place + scaleOffset + r % PARTS * SCALE_PITCH + r / PARTS * 4);
    for_unrolled (int octet = 0; octet < 4; octet++) {
      u32 matrices = place + codeOffset + offsetOf((K_IN_ORDER ? 32 : 8) * octet, 0);
      loadMatrices<true>(codes[octet], matrices);
      if constexpr (PARTS > 1) {
        u32 up[4];
        loadMatrices<true>(up, matrices + CODE_PITCH);
        for_unrolled (int p = 0; p < 4; p++) codes[octet][p] = merged(codes[octet][p], up[p]);
      }
    }
    for_unrolled (int r = 0; r < LANE_ROWS; r++) zeros[r] = raisedNibbles<MMA_TYPE>(nibbles, nibbleOf(r));
    if constexpr (SPLIT_SCALES)
      for_unrolled (u32& scale : scales) scale = splitScale(scale);
  }

  template <bool> INLINE Octet decode(int line, int octet) const {
    Octet v;
    for_unrolled (int p = 0; p < 4; p++)
      v.pair[p] = SPLIT_SCALES
                      ? decodeAWQBySplit(codes[octet][p], nibbleOf(line), zeros[line], scales[line])
                      : decodeAWQ<MMA_TYPE>(codes[octet][p], nibbleOf(line), zeros[line], spread(scales[line], 0));
    return v;
  }

  static INLINE u32 quadLine(const Consumer& me) {
    u32 row = me.rowWarp / WARPS_IN_STRIP * 32 + me.g / 2 * 8 + me.rowWarp % WARPS_IN_STRIP * NIBBLES * 2;
    return PARTS * row + (LANE_ROWS == 4 ? me.g % 2 * 4 : 0);
  }

  // The rows of neighbouring g alternate. With four lines to a lane, the two still have to trade.
  static INLINE float4 inOrder(const Consumer& me, float4 v) {
    if constexpr (LANE_ROWS == 2) return PARTS > 1 ? v : float4{v.x, v.z, v.y, v.w};
    bool odd = me.g % 2;
    float a = __shfl_xor_sync(ALL_LANES, odd ? v.x : v.z, 4), b = __shfl_xor_sync(ALL_LANES, odd ? v.y : v.w, 4);
    if constexpr (PARTS > 1) return odd ? float4{a, b, v.z, v.w} : float4{v.x, v.y, a, b};
    return odd ? float4{a, v.z, b, v.w} : float4{v.x, a, v.y, b};
  }
};
