// If LATE_SCALES: a single token meets FP4 codes that are only unpacked, and the scales multiply the blocks' sums.
//
// One token leaves seven of mma's eight columns spare. So each scale's k get a column of their own, with zeros in the
// others: 2t for block t, and 2t + 1 for the second half of it in NVFP4. Lane 4g + t then holds the sums of the very
// blocks whose scales it has read.
#pragma once
#include WEIGHTS_HEADER
#include "gemm/mma/accumulator.cuh"

constexpr bool LATE_SCALES = Variant::LateScales;
static_assert(!LATE_SCALES || TOKENS == 1 && !WGMMA && !K_IN_ORDER);

// Unpacked bf16 codes are 2^-126 times their values, so activations are raised by 2^RAISED. Those from 2^LOWEST up to
// 2^(127 - RAISED) then give the exact products. If a CTA has any other but 0, it scales the weights instead.
struct ActivationRange {
  static constexpr int RAISED = 90, LOWEST = -80;
  static constexpr bool MATTERS = LATE_SCALES && MMA_TYPE == BF16;
  u32 largest = 0, belowLeast = ~0u;  // 0 wraps round

  INLINE void include(uint4 chunk) {
    u32 pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    for_unrolled (u32 pair : pairs) {
      largest = __vmaxu2(largest, pair & twice(0x7FFF));
      belowLeast = __viaddmin_u16x2(pair & twice(0x7FFF), ~0u, belowLeast);
    }
  }

  INLINE bool isExtreme() const {
    return __vcmpgeu2(largest, powerOfTwo(127 - RAISED)) | __vcmpltu2(belowLeast, powerOfTwo(LOWEST) - twice(1));
  }
};

struct LateScales {
  static constexpr int IN_BLOCK = Variant::wFormat == NVFP4 ? 2 : 1;
  // The sums of codes are 2^SHORTFALL times too small.
  static constexpr int SHORTFALL = MMA_TYPE == BF16 ? 126 - ActivationRange::RAISED : 14;
  float sums[LANE_ROWS] = {};
  u32 columns[IN_BLOCK];  // turn the activations into this lane's column

  INLINE explicit LateScales(const Consumer& me) {
    constexpr u32 OWN = MMA_TYPE == BF16 ? powerOfTwo(ActivationRange::RAISED) : ~0u;
    if constexpr (LATE_SCALES)
      for_unrolled (int i = 0; i < IN_BLOCK; i++) columns[i] = kept(me.g == 2 * me.t + i ? OWN : 0);
  }

  // E8M0 bytes, which are usual ones, also make up for the shortfall.
  static INLINE float scaleOf(u32 bytes, int i) {
    if constexpr (IN_BLOCK == 1) return __uint_as_float(bytes + SHORTFALL << 23);
    else return widen<F16>(widenE4M3(bytes), i);
  }

  INLINE void addSpan(const Weights& weights, SpanOfX x) {
    float blocks[2 * LANE_ROWS] = {};
    for_unrolled (int octet = 0; octet < 4; octet++) {
      Octet rows[LANE_ROWS];
      for_unrolled (int r = 0; r < LANE_ROWS; r++) rows[r] = unpackCodes<MMA_TYPE>(weights.codes[r][octet]);
      Octet token = activationsAt(x.bits, octet, 0);
      u32 column = columns[octet / 2 % IN_BLOCK];
      for_unrolled (u32& pair : token.pair) pair = MMA_TYPE == BF16 ? mul2<BF16>(pair, column) : pair & column;
      mma<4>(blocks, rows, token);
    }
    for_unrolled (int r = 0; r < LANE_ROWS; r++)
      for_unrolled (int i = 0; i < IN_BLOCK; i++)
        sums[r] = fmaf(blocks[2 * r + i], scaleOf(weights.scales[r], i), sums[r]);
  }

  // The whole warp calls it.
  INLINE void addTo(Accumulator& others) const {
    constexpr float FACTOR = (IN_BLOCK == 1 ? 1 : 1ull << SHORTFALL) / Weights::FACTOR;
    for_unrolled (int r = 0; r < LANE_ROWS; r++) {
      float half = sums[r] + __shfl_xor_sync(ALL_LANES, sums[r], 1);
      others.at(0, r) = fmaf(half + __shfl_xor_sync(ALL_LANES, half, 2), FACTOR, others.at(0, r));
    }
  }
};
