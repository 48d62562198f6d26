// The pre-pass of gemm.cu: writes the activations to scratch as [batch][token tile][span] of activations.cuh.
// It stages only the head, which is all of them unless the product overlaps with the rest: see stagers.cuh.
#include "activation_share.cuh"
#include "product.cuh"

extern "C" __global__ void __launch_bounds__(128) stage(const __grid_constant__ Product p) {
  admitNextKernel();
  u32 ctasInTile = ceilDiv(p.headSpans * SHARES_IN_SPAN, 128);
  u32 tile = blockIdx.x / ctasInTile, index = blockIdx.x % ctasInTile * 128 + threadIdx.x;
  u32 span = kept(index / SHARES_IN_SPAN), token = index / 4 % TOKENS, row = kept(tile % p.tokenTiles * TOKENS + token);
  u8* staged = p.staged + (u64(tile) * p.spans + span) * X_SPAN_BYTES;
  Operand x = p.xOf(tile / p.tokenTiles);
  bool wanted = span < p.headSpans && row < x.rows;
  awaitEarlierKernels();

  ActivationShare share;
  share.load(x, row, span, wanted);
  p.clearCounters();
  share.store<true>(token, wanted, [&](u32 offset, uint4 chunk) { *(uint4*)(staged + offset) = chunk; });
}
