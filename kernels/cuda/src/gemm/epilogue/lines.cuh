// The kernels work on lines, which are the rows of W in the order in which the epilogue wants them: if the activation
// is PAIRED, each gate row followed by its up row, and otherwise as they are.
#pragma once
#include "gemm/product.cuh"

constexpr int ACTIVATION = Variant::activation, PAIRING = Variant::pairing;
constexpr bool PAIRED = IS_PAIRED<ACTIVATION>;

constexpr __device__ u32 rowOfLine(u32 line, u32 rows) {
  if (!PAIRED || PAIRING == ALTERNATE) return line;
  return PAIRING == HALVES ? line / 2 + line % 2 * (rows / 2) : line / 32 * 32 + line % 32 / 2 + line % 2 * 16;
}
