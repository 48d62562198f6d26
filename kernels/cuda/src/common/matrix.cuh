// quant.Matrix and quant.Operand on the device. params.go fills them.
#pragma once
#include "formats/fp4.cuh"

struct Matrix {
  u8* data;  // null if absent
  i64 rowStride, colStride;
  int cols, dtype;

  INLINE Matrix advanced(i64 bytes) const { return {data + bytes, rowStride, colStride, cols, dtype}; }
  template <class T> INLINE T& at(i64 row, i64 col) const { return ((T*)data)[row * rowStride + col * colStride]; }
  template <class T> INLINE T* rowOf(i64 row) const { return (T*)data + row * rowStride; }
  INLINE u8 flatByte(u64 index) const { return at<u8>(index / u32(cols), index % u32(cols)); }

  template <int TYPE> INLINE float get(i64 row, i64 col) const {
    if constexpr (TYPE == F32) return at<float>(row, col);
    else if constexpr (TYPE == E4M3) return widen<BF16>(decodeE4M3(at<u8>(row, col)));
    else return widen<TYPE>(at<u16>(row, col));
  }

  template <int TYPE> INLINE void set(i64 row, i64 col, float v) const {
    if constexpr (TYPE == F32) at<float>(row, col) = v;
    else at<u16>(row, col) = u16(roundPair<TYPE>(v, v));
  }

  INLINE float getAny(i64 row, i64 col) const {
    return dtype == BF16 ? get<BF16>(row, col) : dtype == F16 ? get<F16>(row, col) : get<F32>(row, col);
  }
};

// Eight consecutive floats of a row as they lie in memory. Loading and using them are apart, so that several loads
// can be in flight. Columns past the end read as 0 and are not written.
template <int ACCESS> struct Floats {
  static constexpr int TYPE = ACCESS % VECTOR, VECTORS = TYPE == F32 ? 2 : 1;
  union {
    uint4 vectors[VECTORS];
    u32 words[4 * VECTORS];
  };

  INLINE void load(const Matrix& m, i64 row, u32 col, bool wanted = true, int octetsOn = 0) {
    for_unrolled (u32& word : words) word = 0;
    const uint4* source = place(m, row, col) + octetsOn * VECTORS;
    col += 8 * octetsOn;
    if constexpr (ACCESS >= VECTOR) {
      for_unrolled (int i = 0; i < VECTORS; i++) loadIf(wanted & (col < m.cols), vectors[i], source + i);
    } else {
      for_unrolled (int i = 0; i < 8; i++) {
        if (!wanted || col + i >= m.cols) continue;
        if constexpr (TYPE == F32) words[i] = m.at<u32>(row, col + i);
        else words[i / 2] |= u32(m.at<u16>(row, col + i)) << i % 2 * 16;
      }
    }
  }

  INLINE void widenInto(float (&v)[8]) const {
    for_unrolled (int i = 0; i < 8; i++) {
      if constexpr (TYPE == F32) v[i] = __uint_as_float(words[i]);
      else v[i] = widen<TYPE>(words[i / 2], i % 2);
    }
  }

  // In bf16, ready for the quantizers.
  INLINE Octet narrowed() const {
    if constexpr (TYPE == BF16) return interleaved(vectors[0]);
    float v[8];
    widenInto(v);
    return narrowedToOdd(v);
  }

  static INLINE void read(float (&v)[8], const Matrix& m, i64 row, u32 col) {
    Floats raw;
    raw.load(m, row, col);
    raw.widenInto(v);
  }

  static INLINE void write(const Matrix& m, i64 row, u32 col, const float (&v)[8]) {
    if constexpr (ACCESS >= VECTOR) {
      Floats raw;
      for_unrolled (int i = 0; i < 4 * VECTORS; i++) {
        if constexpr (TYPE == F32) raw.words[i] = __float_as_uint(v[i]);
        else raw.words[i] = roundPair<TYPE>(v[2 * i], v[2 * i + 1]);
      }
      if (col < m.cols)
        for_unrolled (int i = 0; i < VECTORS; i++) place(m, row, col)[i] = raw.vectors[i];
    } else {
      for_unrolled (int i = 0; i < 8; i++)
        if (col + i < m.cols) m.set<TYPE>(row, col + i, v[i]);
    }
  }

  static INLINE uint4* place(const Matrix& m, i64 row, u32 col) {
    return (uint4*)(m.data + (row * m.rowStride + col) * (2 * VECTORS));
  }
};

// The same for E4M3, which is only ever read as activations.
template <bool IS_VECTOR> struct FP8Floats {
  uint2 bytes;

  INLINE void load(const Matrix& m, i64 row, u32 col, bool wanted, int octetsOn) {
    bytes = {}, col += 8 * octetsOn;
    if constexpr (IS_VECTOR) {
      if (wanted & (col < m.cols)) bytes = *(const uint2*)(m.rowOf<u8>(row) + col);
    } else {
      for_unrolled (int i = 0; i < 8; i++)
        if (wanted && col + i < m.cols) (i < 4 ? bytes.x : bytes.y) |= u32(m.at<u8>(row, col + i)) << i % 4 * 8;
    }
  }

  // bf16 holds them exactly.
  INLINE Octet narrowed() const {
    Octet r;
    for_unrolled (int p = 0; p < 4; p++)
      r.pair[p] = decodeRaisedE4M3<BF16>(__byte_perm(bytes.x, bytes.y, 0x40 + 0x11 * p));
    return scaled<BF16>(r, powerOfTwo(-118));
  }
};
template <> struct Floats<E4M3> : FP8Floats<false> {};
template <> struct Floats<E4M3 + VECTOR> : FP8Floats<true> {};

INLINE i64 shuffledWeightIndex(u32 row, u32 col, int rowBytes) {
  return i64(row / 16 * 16) * rowBytes + i64(col / 16) * 256 + row % 16 * 16 + col % 16;
}

INLINE i64 shuffledScaleIndex(u32 row, u32 col, u32 cols) {
  return (i64(row / 32) * ceilDiv(cols, 8) + col / 8) * 256 +
         (col % 4 * 64 + row % 16 * 4 + col % 8 / 4 * 2 + row % 32 / 16);
}

struct Operand {
  Matrix data, scales, zeros;
  int rows, k, blocks, group;

  INLINE Operand advanced(i64 dataBytes, i64 scaleBytes, i64 zeroBytes) const {
    return {data.advanced(dataBytes), scales.advanced(scaleBytes), zeros.advanced(zeroBytes), rows, k, blocks, group};
  }

  template <int LAYOUT> INLINE u32 codePair(u32 row, u32 col) const {
    if constexpr (LAYOUT == PLAIN) return data.at<u8>(row, col);
    i64 index = shuffledWeightIndex(row, col, k / 2);
    return LAYOUT == SHUFFLED ? data.data[index] : data.flatByte(index);
  }

  // The codes of columns col to col + 7, 0 past the end. WORDS: rows are plain, contiguous, aligned, whole words.
  template <int LAYOUT, bool WORDS> INLINE u32 codeWord(u32 row, u32 col) const {
    if constexpr (WORDS) return col < k ? *(u32*)(data.rowOf<u8>(row) + col / 2) : 0;
    u32 word = 0;
    for_unrolled (int i = 0; i < 4; i++)
      if (col + 2 * i < k) word |= codePair<LAYOUT>(row, col / 2 + i) << 8 * i;
    return word;
  }

  template <int LAYOUT> INLINE u32 scaleByte(u32 row, u32 block) const {
    if constexpr (LAYOUT == PLAIN) return scales.at<u8>(row, block);
    i64 index = shuffledScaleIndex(row, block, blocks);
    return LAYOUT == SHUFFLED ? scales.data[index] : scales.flatByte(index);
  }
};

INLINE float optionalScale(const float* scale) { return scale ? *scale : 1.0f; }
