// quant.Dequantize for AWQ. Stores bound it: a thread turns one word into 16 bytes, for each of DEPTH consecutive
// k of one group, and neighbouring lanes own neighbouring words.
#include "formats/awq.cuh"

constexpr int SCALE_ACCESS = Variant::scaleAccess, DEPTH = Variant::depth;

struct Params {
  Operand source;
  uint4* out;
};

extern "C" __global__ void __launch_bounds__(256) dequantize_awq(const __grid_constant__ Params p) {
  constexpr int TYPE = SCALE_ACCESS % VECTOR;
  const Operand& source = p.source;
  u32 wordsInRow = source.rows / 8;
  u64 item = threadInGrid(), first = item / wordsInRow * DEPTH;
  u32 col = item % wordsInRow, group = u32(first) / source.group;
  beginKernel();
  if (first >= source.k) return;

  u32 words[DEPTH], zeros = source.zeros.at<u32>(group, col);
  for_unrolled (int i = 0; i < DEPTH; i++) words[i] = source.data.at<u32>(first + i, col);
  Floats<SCALE_ACCESS> scales;
  scales.load(source.scales, group, col * 8);
  for_unrolled (int i = 0; i < DEPTH; i++) {
    auto pair = [&](int j) { return decodeAWQ<TYPE>(words[i], j, raisedNibbles<TYPE>(zeros, j), scales.words[j]); };
    p.out[(first + i) * wordsInRow + col] = {pair(0), pair(1), pair(2), pair(3)};
  }
}
