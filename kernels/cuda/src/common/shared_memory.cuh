// Shared memory, by 32-bit address: loads, stores, asynchronous copies and the barriers that order them.
#pragma once
#include "common/ptx.cuh"

INLINE u32 sharedAddress(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <int BYTES> INLINE u32 loadShared(u32 address) {
  u32 r;
  if constexpr (BYTES == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(r) : "r"(address));
  else asm volatile("ld.shared.u16 %0, [%1];" : "=r"(r) : "r"(address));
  return r;
}

INLINE void loadShared(u32 (&r)[4], u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address));
}

INLINE float4 loadSharedFloats(u32 address) {
  float4 r;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(r.x), "=f"(r.y), "=f"(r.z), "=f"(r.w) : "r"(address));
  return r;
}

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE> INLINE void loadMatrices(u32 (&r)[4], u32 address) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address));
}

INLINE void storeSharedByte(u32 address, u32 v) { asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(v)); }

INLINE void storeShared(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

INLINE void storeShared(u32 address, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y));
}

INLINE void storeShared(u32 address, u32 v) { asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(v)); }

INLINE void storeShared(u32 address, u16 v) { asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(v)); }

INLINE uint4 bitsOf(float4 v) {
  return {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
}

// Fills BYTES, of which only the first `read` come from the source. The others are 0.
template <int BYTES> INLINE void copyFirstBytes(u32 address, const void* source, int read) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(read));
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(BYTES),
                 "r"(read));
}

// Writes zeros without reading if the source is not `inside` its tensor.
template <int BYTES> INLINE void copyAsync(u32 address, const void* source, bool inside) {
  copyFirstBytes<BYTES>(address, source, inside ? BYTES : 0);
}

INLINE void awaitOwnCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets wgmma and the tensor memory accelerator see this thread's earlier stores.
INLINE void publishToAsyncUnits() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Lets bulk copies read what this thread can see in global memory.
INLINE void showGlobalToBulkCopies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Unlike __syncthreads, warps may meet from different places in the program.
INLINE void syncCTA() { asm volatile("barrier.sync 0;" ::: "memory"); }
template <int THREADS> INLINE void syncSome() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Also tells whether any of the threads says so.
template <int THREADS> INLINE bool syncSomeAndAsk(bool says) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(u32(says)), "n"(THREADS)
               : "memory");
  return any;
}

// An mbarrier. Its phases alternate in parity; each ends when all arrivals and all expected bytes have come.
struct Barrier {
  u32 address;

  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
  }

  // Arrives once this thread's earlier copyAsync calls have landed.
  INLINE void arriveAfterCopies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  INLINE void arriveExpecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Counts the bytes of one copy by the tensor memory accelerator.
  INLINE void copyBulk(u32 destination, const void* source, u32 bytes) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
        "l"(source), "r"(bytes), "r"(address)
        : "memory");
  }

  INLINE void await(u32 parity) const {
    if constexpr (__CUDA_ARCH__ >= 900)
      asm volatile(
          "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
              address),
          "r"(parity)
          : "memory");
    else
      asm volatile(
          "{ .reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
          "  @!done nanosleep.u32 20; @!done bra AGAIN; }" ::"r"(address),
          "r"(parity)
          : "memory");
  }
};

// ---- Clusters (sm_90)

INLINE void publishBarriersToCluster() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void arriveInCluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void awaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE u32 addressInRank(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores into another CTA's shared memory and counts the bytes on a barrier there.
INLINE void sendToRank(u32 rank, u32 address, uint4 v, Barrier barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   addressInRank(address, rank)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(addressInRank(barrier.address, rank))
               : "memory");
}
