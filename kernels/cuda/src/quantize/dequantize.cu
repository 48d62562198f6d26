// quant.Dequantize for the FP4 formats. A thread owns an octet.
#include "common/matrix.cuh"

constexpr int FORMAT = Variant::format, CODE_LAYOUT = Variant::codeLayout, SCALE_LAYOUT = Variant::scaleLayout;
constexpr int OUT_ACCESS = Variant::outAccess;
constexpr bool WORDS = Variant::words;

struct Params {
  Operand source;
  Matrix out;
  const float* global;
};

extern "C" __global__ void __launch_bounds__(256) dequantize(const __grid_constant__ Params p) {
  beginKernel();
  const Operand& source = p.source;
  u32 octetsInRow = ceilDiv(u32(p.out.cols), 8);
  float global = optionalScale(p.global);
  for (u64 octet = threadInGrid(); octet < u64(source.rows) * octetsInRow; octet += threadsInGrid()) {
    u32 row = octet / octetsInRow, col = octet % octetsInRow * 8;
    float v[8];
    if (source.data.data) {
      Octet values = decodeCodes(source.codeWord<CODE_LAYOUT, WORDS>(row, col));
      float scale = 1;
      if (source.scales.data)
        scale = widen<BF16>(decodeScale<FORMAT>(source.scaleByte<SCALE_LAYOUT>(row, col / BLOCK<FORMAT>)));
      for_unrolled (int i = 0; i < 8; i++) v[i] = widen<BF16>(values.pair[i % 4], i / 4) * scale * global;
    } else {
      for_unrolled (int i = 0; i < 8; i++)
        v[i] = col + i < p.out.cols ? widen<BF16>(decodeE8M0(source.scales.at<u8>(row, col + i))) : 0.0f;
    }
    Floats<OUT_ACCESS>::write(p.out, row, col, v);
  }
}
