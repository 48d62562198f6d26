// FP8 tensor cores add with about 13 fraction bits, counted from the sum so far. To keep that sum small, its upper
// half is moved to shared memory every PROMOTION_STAGES stages; a second set of sums would not fit the registers.
#pragma once
#include "gemm/mma/accumulator.cuh"

constexpr int PROMOTION_STAGES = 1024 / SPAN, PROMOTED_IN_REGISTERS = Variant::PromotedInRegisters;

// A word holds the upper halves of two floats. The second one is taken to be the whole word, which saves masking it.
struct Promotion {
  // Of a thread's vectors of four words, the first PROMOTED_IN_REGISTERS stay there, which leaves the ring more
  // buffers.
  static constexpr int VECTORS = Accumulator::SUMS / 8,
                       BYTES = FP8 ? (VECTORS - PROMOTED_IN_REGISTERS) * CONSUMERS * 16 : 0;
  u32 address;  // this thread's
  u32 held[PROMOTED_IN_REGISTERS + 1][4] = {};

  // Adds what was promoted to the sums if `take`, then moves their upper halves there if GIVE. Neither loses a bit that
  // an fp32 addition would keep.
  template <bool GIVE> INLINE void update(Accumulator& accumulator, bool take) {
    for_unrolled (int i = 0; i < VECTORS; i++) {
      bool inShared = i >= PROMOTED_IN_REGISTERS;
      u32 place = address + (i - PROMOTED_IN_REGISTERS) * CONSUMERS * 16, loaded[4] = {};
      u32(&words)[4] = inShared ? loaded : held[i];
      if (inShared && take) loadShared(words, place);
      for_unrolled (int j = 0; j < 4; j++) {
        float &first = accumulator.sums[8 * i + j], &second = accumulator.sums[8 * i + 4 + j];
        first += widen<BF16>(words[j]), second += __uint_as_float(words[j]);
        if constexpr (GIVE) {
          words[j] = highHalves(__float_as_uint(first), __float_as_uint(second));
          first -= widen<BF16>(words[j]), second -= __uint_as_float(words[j]);
        }
      }
      if (GIVE && inShared) storeShared(place, {words[0], words[1], words[2], words[3]});
    }
  }
};
