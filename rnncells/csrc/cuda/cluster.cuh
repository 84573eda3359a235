// The instructions for a cluster of blocks, which need sm_90.
#pragma once

#include "hardware.cuh"

#define CLUSTER_OF(blocks) __attribute__((cluster_dims(blocks, 1, 1)))

// Orders memory as a barrier does, for all threads of the cluster.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" : : : "memory");
}

// The address of the same place in the shared memory of the cluster's block with this rank.
DEVICE unsigned in_block(const void* p, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
  return address;
}

// A phase of this mbarrier ends once `expect_bytes` has been called, and as many have been sent.
DEVICE void make_mbarrier(void* p) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n\tfence.mbarrier_init.release.cluster;"
               : : "r"(shared_address(p)) : "memory");
}

DEVICE void expect_bytes(void* mbarrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               : : "r"(shared_address(mbarrier)), "r"(bytes) : "memory");
}

// Whether the phase of this parity has ended. If so, what was sent in it may be read.
#define PHASE_TEST(name, instruction)                                                          \
  DEVICE bool name(void* mbarrier, unsigned parity) {                                          \
    unsigned has_ended;                                                                        \
    asm volatile("{ .reg .pred p; mbarrier." instruction ".parity.acquire.cluster"             \
                 ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"                       \
                 : "=r"(has_ended) : "r"(shared_address(mbarrier)), "r"(parity) : "memory");   \
    return has_ended;                                                                          \
  }
PHASE_TEST(has_phase_ended, "test_wait")
PHASE_TEST(sleep_for_phase, "try_wait")  // for a time that the card chooses, so it cannot be counted

// Writes into a block's shared memory, and counts the bytes on an mbarrier of that block.
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"

DEVICE void send(unsigned to, const unsigned (&x)[4], unsigned mbarrier) {
  asm volatile(SEND ".v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               : : "r"(to), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(mbarrier) : "memory");
}

DEVICE void send(unsigned to, float x, unsigned mbarrier) {
  asm volatile(SEND ".f32 [%0], %1, [%2];" : : "r"(to), "f"(x), "r"(mbarrier) : "memory");
}

DEVICE void send(unsigned to, double x, unsigned mbarrier) {
  asm volatile(SEND ".f64 [%0], %1, [%2];" : : "r"(to), "d"(x), "r"(mbarrier) : "memory");
}
