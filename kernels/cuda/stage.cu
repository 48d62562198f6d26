// The pre-pass of gemm.cu: writes the activations to scratch as [batch][token tile][span] of activations.cuh.
#define READS_ACTIVATIONS
#include "activations.cuh"

struct Params {
  Operand x;
  i64 batchStrideBytes, scaleBatchStrideBytes;
  u8* staged;
  u32 tokenTiles, spans, ctasInTile;
};

extern "C" __global__ void __launch_bounds__(128) stage(const __grid_constant__ Params p) {
  u32 tile = blockIdx.x / p.ctasInTile, batch = tile / p.tokenTiles;
  u64 index = u64(blockIdx.x % p.ctasInTile) * 128 + threadIdx.x;
  u32 span = index / ActivationShare::IN_SPAN;
  u8* staged = p.staged + (u64(tile) * p.spans + span) * X_SPAN_BYTES;
  Operand x = p.x.advanced(batch * p.batchStrideBytes, batch * p.scaleBatchStrideBytes);
  beginKernel();

  ActivationShare share;
  share.load(x, tile % p.tokenTiles * TOKENS, span, span < p.spans, index % ActivationShare::IN_SPAN);
  share.store([&](u32 offset, uint4 chunk) { *(uint4*)(staged + offset) = chunk; });
}
