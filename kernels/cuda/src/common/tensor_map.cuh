// Copies of boxes between a tensor and shared memory, by the tensor memory accelerator (sm_90).
#pragma once
#include "common/shared_memory.cuh"

#define LOAD_BOX(RANK, CORNER)                                                            \
  asm volatile("cp.async.bulk.tensor." RANK                                               \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"                     \
               " [%0], [%1, {" CORNER "}], [%2];"                                         \
               :                                                                          \
               : "r"(address), "l"(this), "r"(barrier.address), "r"(word), "r"(i), "r"(j) \
               : "memory")

// See gpu.Tensor. A box's corner is given from the inside out. What lies outside the tensor reads as 0 and is not
// stored.
struct alignas(64) TensorMap {
  u8 opaque[128];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // The barrier counts the whole box's bytes.
  template <int RANK = 2> INLINE void load(u32 address, Barrier barrier, u32 word, u32 i, u32 j = 0) const {
    if constexpr (RANK == 2) LOAD_BOX("2d", "%3, %4");
    else LOAD_BOX("3d", "%3, %4, %5");
  }

  INLINE void store(u32 address, u32 word, u32 row) const {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 :
                 : "l"(this), "r"(word), "r"(row), "r"(address)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
};

// Returns when this thread's stores of boxes have read their shared memory.
INLINE void awaitOwnBoxes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Where a byte of a swizzled box lies, if the box begins at a multiple of 1024.
template <int BOX_BYTES> INLINE u32 swizzled(u32 offset) { return offset ^ offset / 128 % (BOX_BYTES / 16) * 16; }

// True in the same one lane each time. The assembler then knows that a copy's operands come from one thread.
INLINE bool elected() {
  u32 yes;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(yes));
  return yes;
}
