// Turns activations into the 16-bit tiles that the tensor cores read.
//
// A span is 128 consecutive k: four blocks t, of four octets i, of four pairs p. The lanes of gemm.cu own a block of
// weights each, so an MMA step needs one pair from each block. A token's span is therefore stored as 16 chunks of 16
// bytes, where chunk 4i + p holds pair p of octet i of the four blocks. Chunks 0 to 7 of all TOKENS come first, in
// rows of 128 bytes with wgmma's swizzle, then chunks 8 to 15.
//
// MXFP4 weights need bf16's range, so fp16 activations are stored as two PIECES of bf16 that add up to them.
#pragma once
#include "matrix.cuh"

constexpr int SPAN = 128;
constexpr int X_HALF_BYTES = TOKENS * 128, X_PIECE_BYTES = 2 * X_HALF_BYTES, X_SPAN_BYTES = PIECES * X_PIECE_BYTES;

INLINE u32 chunkOffset(u32 token, u32 chunk) { return chunk / 8 * X_HALF_BYTES + token * 128 + (chunk % 8 ^ token % 8) * 16; }

#ifdef READS_ACTIVATIONS

// One thread's share of a tile: octet i of the four blocks of one token's span. Four neighbouring lanes hold a span.
struct ActivationShare {
  static constexpr int IN_SPAN = TOKENS * 4;

  u32 token, span, octet;
  bool wanted;  // tokens past M are left as they are: they only feed results that are never stored
  Floats<X_FORMAT == DENSE ? X_ACCESS : BF16> floats[4];
  u32 codes[4], scales[4];

  // Share `index` of a run of `spans` spans.
  INLINE void load(const Operand& x, u32 firstToken, u32 firstSpan, u32 spans, u32 index) {
    token = index / 4 % TOKENS, span = index / IN_SPAN, octet = index % 4;
    u32 row = firstToken + token;
    wanted = span < spans && row < x.rows;
    UNROLL for (int t = 0; t < 4; t++) {
      u32 col = (firstSpan + span) * SPAN + t * 32 + octet * 8;
      if constexpr (X_FORMAT == DENSE) {
        floats[t].load(x.data, row, col, wanted);
      } else {
        codes[t] = scales[t] = 0;
        if (!wanted || col >= x.k) continue;
        codes[t] = x.codeWord<PLAIN, X_ACCESS >= VECTOR>(row, col);
        scales[t] = x.scaleByte<X_SCALE_LAYOUT>(row, col / BLOCK<X_FORMAT>);
      }
    }
  }

  INLINE Octet piece(int t, int index) const {
    if constexpr (X_FORMAT != DENSE) return scaled<BF16>(decodeCodes(codes[t]), decodeScale<X_FORMAT>(scales[t]));
    else if constexpr (QUANTIZE_X) return roundToMXFP4(floats[t].narrowed());
    else if constexpr (PIECES == 1) return interleaved(floats[t].vectors[0]);
    else {
      float v[8];
      floats[t].widenInto(v);
      // fmaxf makes the remainder of an infinity 0. A remainder has the value's sign, as the first piece is cut off.
      if (index) UNROLL for (float& value : v) value = copysignf(fmaxf(fabsf(value - cut(value)), 0.0f), value);
      Octet r;
      UNROLL for (int p = 0; p < 4; p++) r.pair[p] = highHalves(__float_as_uint(v[p]), __float_as_uint(v[p + 4]));
      return r;
    }
  }

  // The whole warp calls it. `write` gets an offset from the run's first span, and a chunk.
  template <class Write> INLINE void store(Write write) const {
    UNROLL for (int index = 0; index < PIECES; index++) {
      Octet v[4];
      UNROLL for (int t = 0; t < 4; t++) v[t] = piece(t, index);
      if (wanted) UNROLL for (int p = 0; p < 4; p++)
        write(span * X_SPAN_BYTES + index * X_PIECE_BYTES + chunkOffset(token, 4 * octet + p),
              uint4{v[0].pair[p], v[1].pair[p], v[2].pair[p], v[3].pair[p]});
    }
  }

  static INLINE float cut(float v) { return __uint_as_float(__float_as_uint(v) & 0xFFFF0000); }
};

#endif
