// How sums of products become results, for every GEMM kernel: quant.Gemm.Finish.
#pragma once
#include "gemm/epilogue/lines.cuh"
#include "gemm/schedule/token_tile.cuh"

constexpr int OUT_TYPE = Variant::outType;
constexpr int LINES_IN_COLUMN = PAIRED ? 2 : 1, RESULT_BYTES = OUT_TYPE == F32 ? 4 : 2;

// ROW_GLOBALS: rows differ in their global scales. WEIGHTED: each token has a factor: see weightOfToken.
constexpr bool ROW_GLOBALS = Variant::rowGlobals, WEIGHTED = Variant::weighted;
// The results of four lines are one aligned vector, and the bias is the same for every token, and of BIAS_TYPE or 0.
constexpr bool VECTOR_STORES = Variant::vectorStores;
constexpr int BIAS_TYPE = Variant::biasType;

// What all sums of an expert or a batch are multiplied by.
INLINE float commonFactor(const Product& p, u32 expert) {
  return p.alpha * (!ROW_GLOBALS && p.global ? *p.globalsOf(expert) : 1.0f);
}

template <int COUNT> struct Values {
  float v[COUNT];

  // As OUT_TYPE.
  INLINE auto bits() const {
    auto word = [&](int i) { return __float_as_uint(v[i]); };
    if constexpr (OUT_TYPE == F32 && COUNT == 4) return uint4{word(0), word(1), word(2), word(3)};
    else if constexpr (OUT_TYPE == F32 && COUNT == 2) return uint2{word(0), word(1)};
    else if constexpr (OUT_TYPE == F32) return word(0);
    else if constexpr (COUNT == 4) return uint2{roundPair<OUT_TYPE>(v[0], v[1]), roundPair<OUT_TYPE>(v[2], v[3])};
    else if constexpr (COUNT == 2) return roundPair<OUT_TYPE>(v[0], v[1]);
    else return u16(roundPair<OUT_TYPE>(v[0], v[0]));
  }
};

// For LINES lines from `line` on: of any token if VECTOR_STORES, or else of the one that is named.
template <int LINES> struct Epilogue {
  const Product& p;
  float factors[LINES], bias[LINES];

  INLINE Epilogue(const Product& p, u32 expert, u32 line, float factor, u32 token = 0) : p(p) {
    for_unrolled (int i = 0; i < LINES; i++) factors[i] = factor, bias[i] = -0.0f;  // adding that changes nothing
    if (line >= p.w.rows) return;
    for_unrolled (int i = 0; i < LINES; i++) {
      u32 row = rowOfLine(line + i, p.w.rows);
      if constexpr (ROW_GLOBALS) factors[i] *= p.globalsOf(expert)[row / p.globalRun % p.globals * p.globalStride];
      if constexpr (VECTOR_STORES && BIAS_TYPE != 0) bias[i] = p.beta * p.biasOf(expert).get<BIAS_TYPE>(0, row);
      if (!VECTOR_STORES && p.bias.data) bias[i] = p.beta * p.biasOf(expert).getAny(token, row);
    }
  }

  // Returns the bits to store.
  INLINE auto operator()(Values<LINES> sums, float weight = 1) const {
    Values<LINES / LINES_IN_COLUMN> results;
    for_unrolled (int i = 0; i < LINES; i++) sums.v[i] = fmaf(sums.v[i], factors[i] * weight, bias[i]);
    for_unrolled (int i = 0; i < LINES; i += LINES_IN_COLUMN)
      results.v[i / LINES_IN_COLUMN] = p.gate.apply<ACTIVATION>(sums.v[i], sums.v[i + PAIRED]);
    return results.bits();
  }
};

// Stores one result, whatever the strides.
INLINE void storeColumn(const Product& p, u32 batch, u32 expert, u32 token, u32 line, float factor,
                        Values<LINES_IN_COLUMN> sums) {
  auto bits = Epilogue<LINES_IN_COLUMN>(p, expert, line, factor, token)(sums, WEIGHTED ? weightOfToken(p, token) : 1);
  p.outOf(batch).at<decltype(bits)>(token, line / LINES_IN_COLUMN) = bits;
}
