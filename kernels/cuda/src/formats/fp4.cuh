// E2M1 codes and their scales, eight values at a time.
#pragma once
#include "common/ptx.cuh"

// Eight consecutive values as 16-bit floats. Pair p holds values p and p + 4, as they fall out of a word of codes.
struct Octet {
  u32 pair[4];
};

template <int TYPE> INLINE Octet scaled(Octet v, u32 factors) {
  for_unrolled (u32& pair : v.pair) pair = mul2<TYPE>(pair, factors);
  return v;
}

// From eight 16-bit floats in memory order.
INLINE Octet interleaved(uint4 v) {
  return {lowHalves(v.x, v.z), highHalves(v.x, v.z), lowHalves(v.y, v.w), highHalves(v.y, v.w)};
}

// ---- Decoding

// Moves each code's sign to the float's, and its magnitude to the lowest two exponent bits and the first fraction
// bit. That is the value times 2^-126 in bf16, and times 2^-14 in fp16.
template <int TYPE> INLINE Octet unpackCodes(u32 q) {
  if constexpr (TYPE == BF16) {
    constexpr u32 MAGNITUDES = twice(0x01DC), FLOAT = twice(0x81C0);
    u32 low = select(q << 2, q << 8, MAGNITUDES), high = select(q >> 6, q, MAGNITUDES);
    return {low << 4 & FLOAT, low & FLOAT, high << 4 & FLOAT, high & FLOAT};
  } else {
    constexpr u32 SIGNS = 0x80808080, FLOAT = twice(0x8E00);
    u32 even = select(q << 4, q << 1, SIGNS), odd = select(q, q >> 3, SIGNS);
    return {even << 8 & FLOAT, odd << 8 & FLOAT, even & FLOAT, odd & FLOAT};
  }
}

constexpr u32 E8M0_NAN = 255;

// A pair of bf16 2^exponent, in the normal range.
constexpr __device__ u32 powerOfTwo(int exponent) { return twice((exponent + 127) << 7); }

// A pair of bf16 that equal an E8M0 byte. Byte 0 is a subnormal.
INLINE u32 decodeE8M0(u32 scale) { return scale == E8M0_NAN ? twice(0x7FFF) : max(scale * twice(0x80), twice(0x40)); }

INLINE Octet decodeCodes(u32 q) { return scaled<BF16>(unpackCodes<BF16>(q), powerOfTwo(126)); }

// A pair of E4M3 bytes in the low half, times 2^118 in bf16 or 2^7 in fp16: as much as fits.
template <int TYPE> INLINE u32 decodeRaisedE4M3(u32 bytes) {
  if constexpr (__CUDA_ARCH__ >= 890) {
    u32 v = widenE4M3(bytes);
    if constexpr (TYPE == F16) return mul2<F16>(v, twice(0x5800));
    else return mul2<BF16>(roundPair<BF16>(widen<F16>(v, 0), widen<F16>(v, 1)), powerOfTwo(118));
  }
  u32 top = __byte_perm(bytes, 0, 0x1404), magnitudes = top & twice(0x7F00);
  u32 v = select(top, magnitudes >> (TYPE == BF16 ? 4 : 1), twice(0x8000));
  v = TYPE == BF16 ? mul2<BF16>(mul2<BF16>(v, powerOfTwo(120)), powerOfTwo(118)) : mul2<F16>(v, twice(0x7800));
  // The NaN byte has become 480. Times 2.25 (fp16: 1.125) it alone overflows, and infinity times 0 is NaN.
  return fma2<TYPE>(mul2<TYPE>(v, twice(TYPE == BF16 ? 0x4010 : 0x3C80)), 0, v);
}

// A pair of bf16 that equal an E4M3 byte.
INLINE u32 decodeE4M3(u32 scale) {
  u32 raised = decodeRaisedE4M3<BF16>(scale * 0x101);
  return mul2<BF16>(raised, powerOfTwo(-118));
}

template <int FORMAT> constexpr int BLOCK = FORMAT == NVFP4 ? 16 : 32;

template <int FORMAT> INLINE u32 decodeScale(u32 scale) {
  static_assert(FORMAT == MXFP4 || FORMAT == NVFP4);
  return FORMAT == NVFP4 ? decodeE4M3(scale) : decodeE8M0(scale);
}

// ---- Encoding

// Narrows to bf16, rounding to odd. Every decision of the quantizers falls on a value with fewer bits than bf16, so
// it comes out as it would on the fp32 value.
INLINE Octet narrowedToOdd(const float (&v)[8]) {
  Octet r;
  for_unrolled (int p = 0; p < 4; p++) {
    u32 a = __float_as_uint(v[p]), b = __float_as_uint(v[p + 4]);
    r.pair[p] = highHalves(a, b) | __vminu2(lowHalves(a, b), twice(1));
  }
  return r;
}

// The largest magnitudes of two blocks, whose octets lie in four neighbouring lanes. The whole warp calls it.
INLINE u32 largestOfBlocks(Octet a, Octet b) {
  auto halves = [](Octet v) {
    return max2(max2(abs2(v.pair[0]), abs2(v.pair[1])), max2(abs2(v.pair[2]), abs2(v.pair[3])));
  };
  u32 largest = max2(lowHalves(halves(a), halves(b)), highHalves(halves(a), halves(b)));
  largest = max2(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
  return max2(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
}

// See quant.Rounding.
struct Rounding {
  u32 carry;
  int leastScale;

  INLINE u32 scale(u32 largest) const {
    u32 ordinary = max(int((largest + carry) >> 23) - 2, largest ? leastScale : 0);
    return largest < 0x7F800000 ? ordinary : E8M0_NAN;
  }
};

INLINE u32 inverseOfScale(u32 scale) { return powerOfTwo(127) - scale * twice(0x80); }

// Rounds a pair of bf16 below 7 in magnitude to E2M1 values. Their step is half of the value's power of two, which
// counts as at least 1. Adding 96 times that power leaves exactly this step in the last place.
INLINE u32 roundToE2M1(u32 pair) {
  u32 power = max2(pair & twice(0x7F80), powerOfTwo(0));
  return fma2<BF16>(power, twice(0xC2C0), fma2<BF16>(power, twice(0x42C0), pair));
}

INLINE u32 encodeCodes(Octet v, u32 factors) {
  u32 word = 0;
  for_unrolled (int p = 0; p < 4; p++) {
    u32 magnitude = min2(mul2<BF16>(abs2(v.pair[p]), factors), twice(0x40C0));
    u32 bits = mul2<BF16>(roundToE2M1(magnitude), powerOfTwo(-126));
    word += (bits >> 6 | v.pair[p] >> 12 & twice(8)) << 4 * p;
  }
  return word;
}

// What quantizing and decoding would give, for octets of two blocks. These roundings leave every value below 7, so
// none is limited. The halves of each word below belong to one block each.
template <int ROUNDING> INLINE void roundToMXFP4(Octet& a, Octet& b) {
  static_assert(ROUNDING == EVEN || ROUNDING == RCEIL);
  constexpr u32 CARRY = ROUNDING == EVEN ? 0x20 : 0x3F, LEAST_SCALE = ROUNDING == RCEIL;
  u32 largest = largestOfBlocks(a, b);
  u32 power = min2(largest, twice(0x7F7F)) + twice(CARRY) & twice(0x7F80);
  u32 scaleBytes = max2(power, twice(2 + LEAST_SCALE << 7)) - twice(2 << 7);  // in the place of the exponent
  u32 scales = fma2<BF16>(largest, 0, max2(scaleBytes, twice(0x40)));         // NaN if the largest is not finite
  auto round = [&](Octet& v, int half) {
    v = scaled<BF16>(v, spread(powerOfTwo(127) - scaleBytes, half));
    for_unrolled (u32& pair : v.pair) pair = roundToE2M1(pair);
    v = scaled<BF16>(v, spread(scales, half));
  };
  round(a, 0), round(b, 1);
}
