// The layout of the activations that the tensor cores read.
//
// A span is 128 consecutive k: four blocks t, of four octets i, of four pairs p. The lanes of gemm.cu own a block of
// weights each, so an MMA step needs one pair from each block. A token's span is therefore stored as 16 chunks of 16
// bytes, where chunk 4i + p holds pair p of octet i of the four blocks. Chunks 0 to 7 of all TOKENS come first, in
// rows of 128 bytes with wgmma's swizzle, then chunks 8 to 15.
//
// In FP8 a span is 8 chunks: chunk 2i + h holds values 4h to 4h + 3 of octet i of the four blocks.
//
// If K_IN_ORDER, the decoder follows X instead: chunk c holds k = 8c to 8c + 7, as a tensor map would copy them.
#pragma once
#include "gemm/schedule/token_tile.cuh"

constexpr int SPAN = 128;
constexpr bool FP8 = Variant::FP8, K_IN_ORDER = Variant::KInOrder;
constexpr int X_HALF_BYTES = TOKENS * 128, X_SPAN_BYTES = (FP8 ? 1 : 2) * X_HALF_BYTES;

INLINE u32 chunkOffset(u32 token, u32 chunk) {
  return chunk / 8 * X_HALF_BYTES + token * 128 + (chunk % 8 ^ token % 8) * 16;
}
