// Reads activations in any form and turns them into the tiles of layout.cuh.
#pragma once
#include "gemm/activations/layout.cuh"

constexpr int X_FORMAT = Variant::xFormat, X_ACCESS = Variant::xAccess, X_SCALE_LAYOUT = Variant::xScaleLayout;
constexpr int X_ROUNDING = Variant::xRounding;  // to MXFP4; 0 for none
constexpr bool QUANTIZE_X = X_ROUNDING != 0;
static_assert(!K_IN_ORDER || X_FORMAT == DENSE && !QUANTIZE_X && !FP8);

// Makes lane 2j hold the `first` of both lanes and lane 2j + 1 their `second`; each gets the even lane's in `first`.
// If first and second are neighbouring chunks, each store of the two lanes then fills a whole sector of 32 bytes.
// Half-filled sectors made preparing 4096 x 4096 activations 10 us slower on an H100.
INLINE void tradeWithNeighbour(uint4& first, uint4& second) {
  bool odd = threadIdx.x % 2;
  auto trade = [&](u32& a, u32& b) {
    u32 traded = __shfl_xor_sync(ALL_LANES, odd ? a : b, 1);
    a = odd ? traded : a, b = odd ? b : traded;
  };
  trade(first.x, second.x), trade(first.y, second.y), trade(first.z, second.z), trade(first.w, second.w);
}

// One thread's share: the same octet of the four blocks of one token's span. Four neighbouring lanes hold the span.
struct ActivationShare {
  Floats<X_FORMAT == DENSE ? X_ACCESS : BF16> floats[4];
  u32 codes[4], scales[4];

  static INLINE u32 octet() { return threadIdx.x % 4; }

  // What is not wanted, or past the end of K, is 0.
  INLINE void load(const Operand& x, u32 row, u32 span, bool wanted) {
    u32 col = span * SPAN + octet() * 8;
    for_unrolled (int t = 0; t < 4; t++) {
      if constexpr (X_FORMAT == DENSE) {
        floats[t].load(x.data, row, col, wanted, 4 * t);
      } else {
        codes[t] = scales[t] = 0;
        if (!wanted || col + 32 * t >= x.k) continue;
        codes[t] = x.codeWord<PLAIN, X_ACCESS >= VECTOR>(row, col + 32 * t);
        scales[t] = x.scaleByte<X_SCALE_LAYOUT>(row, (col + 32 * t) / BLOCK<X_FORMAT>);
      }
    }
  }

  // In bf16, but for fp16 that is multiplied as it is.
  template <int ACCESS> static INLINE Octet operandOf(const Floats<ACCESS>& floats) {
    if constexpr (ACCESS % VECTOR == F16 && !QUANTIZE_X && !FP8) return interleaved(floats.vectors[0]);
    else return floats.narrowed();
  }

  template <class Raw> static INLINE uint4 bitsOf(const Raw& raw) { return raw.vectors[0]; }

  // The whole warp calls it.
  INLINE void convert(Octet (&v)[4]) const {
    for_unrolled (int t = 0; t < 4; t++) {
      if constexpr (X_FORMAT != DENSE) v[t] = scaled<BF16>(decodeCodes(codes[t]), decodeScale<X_FORMAT>(scales[t]));
      else v[t] = operandOf(floats[t]);
    }
    constexpr int ROUNDING = QUANTIZE_X ? X_ROUNDING : EVEN;
    if constexpr (QUANTIZE_X) roundToMXFP4<ROUNDING>(v[0], v[1]), roundToMXFP4<ROUNDING>(v[2], v[3]);
  }

  // Calls write(offset in the span's tile, chunk) for each chunk of a 16-bit share. The whole warp calls it.
  template <bool WHOLE_SECTORS, class Write> INLINE void store(u32 token, bool wanted, Write write) const {
    if constexpr (!K_IN_ORDER) storeReordered<WHOLE_SECTORS>(token, wanted, write);
    else if (wanted)
      for_unrolled (int t = 0; t < 4; t++) write(chunkOffset(token, 4 * t + octet()), bitsOf(floats[t]));
  }

  template <bool WHOLE_SECTORS, class Write> INLINE void storeReordered(u32 token, bool wanted, Write write) const {
    Octet v[4];
    convert(v);
    uint4 chunks[4];
    for_unrolled (int p = 0; p < 4; p++) chunks[p] = {v[0].pair[p], v[1].pair[p], v[2].pair[p], v[3].pair[p]};
    if constexpr (WHOLE_SECTORS) tradeWithNeighbour(chunks[0], chunks[1]), tradeWithNeighbour(chunks[2], chunks[3]);
    u32 offset = chunkOffset(token, WHOLE_SECTORS ? octet() / 2 * 8 + octet() % 2 : 4 * octet());
    if (wanted)
      for_unrolled (int p = 0; p < 4; p++) write(offset ^ 16 * (WHOLE_SECTORS ? p / 2 * 2 + p % 2 * 4 : p), chunks[p]);
  }
};

// Threads are numbered by [span][token][octet]. Tokens past M are left as they are: their results are never stored.
constexpr int SHARES_IN_SPAN = 4 * TOKENS;
