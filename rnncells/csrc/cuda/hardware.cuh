// What only a GPU can do, from sm_80 on. The other headers are plain C++ on top of this one and
// cluster.cuh, and need no CUDA header.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void

// A barrier gives up after so many polls. It reads no clock, since that also runs while preempted.
DEVICE unsigned max_polls() { return 1u << 24; }

DEVICE void tell_host(unsigned* flag) {
  asm volatile("st.relaxed.sys.global.u32 [%0], 1;" : : "l"(flag) : "memory");
}

DEVICE unsigned thread_index() { return threadIdx.x; }
DEVICE unsigned block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }

// A barrier that also tells whether any thread of the block gave true.
DEVICE bool sync_block_any(bool x) { return __syncthreads_or(x); }

template <class T>
DEVICE T shuffle_xor(T x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }

// The compiler knows that a warp cannot part at a branch on this.
DEVICE bool is_any_in_warp(bool x) { return __any_sync(0xffffffffu, x); }

DEVICE unsigned shuffle(unsigned x, int lane) { return __shfl_sync(0xffffffffu, x, lane); }

DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

DEVICE unsigned shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// These hide how an address was made, or the compiler would compute it again at every step.
template <class T>
DEVICE T* held_shared(T* p) {
  unsigned address = shared_address(p);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <class T>
DEVICE T* held_global(T* p) {
  size_t address = __cvta_generic_to_global(p);
  asm("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

template <class T>
DEVICE T read(const T* p) { return *p; }

template <class T>
DEVICE void write(T* p, T x) { *p = x; }

// These two read what another block wrote, so they bypass L1.
DEVICE void read_l2(unsigned (&x)[4], const void* p) {
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(p) : "memory");
}

template <class T>
DEVICE T read_l2(const T* p) { return __ldcg(p); }

DEVICE void prefetch_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" : : "l"(p)); }

DEVICE void increment_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}

DEVICE unsigned read_acquire(const unsigned* counter) {
  unsigned x;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(counter) : "memory");
  return x;
}

DEVICE float float_from_bits(unsigned x) { return __uint_as_float(x); }

DEVICE float float_from_half(unsigned short x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}

// Rounded to nearest. PTX names the high half first.
DEVICE unsigned pack_halves(float low, float high) {
  unsigned y;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));
  return y;
}

DEVICE unsigned pack_bfloats(float low, float high) {
  unsigned y;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low));
  return y;
}

DEVICE float round_to_tf32(float x) {
  unsigned y;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
  return __uint_as_float(y);
}

#define APPROXIMATION(name, instruction)              \
  DEVICE float name(float x) {                        \
    float y;                                          \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));   \
    return y;                                         \
  }
APPROXIMATION(fast_exp2, "ex2.approx.ftz.f32")        // 2 ulp
APPROXIMATION(fast_reciprocal, "rcp.approx.ftz.f32")  // 1 ulp
APPROXIMATION(rough_tanh, "tanh.approx.f32")          // relative error 2^-11

// c += a b over a warp, with a of 16 rows, b of 8 columns, and a depth of 32 bytes.
#define MMA(name, shape, type)                                                       \
  DEVICE void name(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {  \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "     \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
  }
MMA(mma_half, "m16n8k16", "f16")
MMA(mma_bfloat, "m16n8k16", "bf16")
MMA(mma_tf32, "m16n8k8", "tf32")
