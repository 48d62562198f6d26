// The pre-pass of gemm.cu: writes the activations to scratch as [batch][token tile][span] of layout.cuh.
// It prepares only the head, which is all of them unless the product overlaps with the rest: see overlap.cuh.
#include "gemm/activations/share.cuh"

using Params = Product;

extern "C" __global__ void __launch_bounds__(128) prepare(const __grid_constant__ Params p) {
  if constexpr (ROUTED) awaitEarlierKernels();
  admitNextKernel();
  u32 ctasInTile = ceilDiv(p.headSpans * SHARES_IN_SPAN, 128);
  u32 number = blockIdx.x / ctasInTile, index = blockIdx.x % ctasInTile * 128 + threadIdx.x;
  TokenTile tile{number / p.tokenTiles, number % p.tokenTiles, assignmentOf(p, number)};
  u32 span = kept(index / SHARES_IN_SPAN), token = index / 4 % TOKENS, row = kept(tile.xRow(p, token));
  u8* prepared = p.prepared + (u64(number) * p.spans + span) * X_SPAN_BYTES;
  Operand x = p.xOf(tile.batch);
  bool wanted = span < p.headSpans && tile.has(p, token);
  if constexpr (!ROUTED) awaitEarlierKernels();
  else if (!__any_sync(ALL_LANES, wanted)) return;

  ActivationShare share;
  share.load(x, row, span, wanted);
  if constexpr (!ROUTED) p.clearCounters();
  share.store<true>(token, wanted, [&](u32 offset, uint4 chunk) { *(uint4*)(prepared + offset) = chunk; });
}
