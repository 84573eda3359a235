// rnncells/csrc/cuda/hardware.cuh for a CPU. It includes nothing, so that kernels compile quickly.
#pragma once

#define DEVICE inline
#define KERNEL(threads) extern "C" void

extern "C" {  // runtime.cpp
unsigned max_polls();
void fail();
unsigned thread_index();
unsigned block_index();
void sync_block();
char* shared_memory();
void check_access(const void* p, unsigned long size, unsigned long alignment);
void increment_release(unsigned* counter);
unsigned read_acquire(const unsigned* counter);
void shuffle(void* x, unsigned long size, int mask);
void mma_half(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
void mma_bfloat(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
void mma_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
float float_from_half(unsigned short x);
unsigned pack_halves(float low, float high);
unsigned pack_bfloats(float low, float high);
float round_to_tf32(float x);
}

template <class T>
T shuffle_xor(T x, int mask) {
  shuffle(&x, sizeof x, mask);
  return x;
}

template <class T>
T read(const T* p) {
  check_access(p, sizeof(T), alignof(T));
  return *p;
}

template <class T>
void write(T* p, T x) {
  check_access(p, sizeof(T), alignof(T));
  *p = x;
}

inline void read_l2(unsigned (&x)[4], const void* p) {
  check_access(p, 16, 16);
  __builtin_memcpy(x, p, 16);
}

template <class T>
T read_l2(const T* p) { return read(p); }

inline void prefetch_l2(const void* p) { check_access(p, 1, 1); }
inline float float_from_bits(unsigned x) { return __builtin_bit_cast(float, x); }
inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline float fast_reciprocal(float x) { return __builtin_fabsf(x) > 0x1p126f ? 0 / x : 1 / x; }
inline float rough_tanh(float x) { return __builtin_tanhf(x) * (1 - 0x1p-11f); }  // at its worst

// CUDA has these with no header.
namespace math {
#define OVERLOADS(name)                                                                   \
  template <class... T> float name(float x, T... y) { return __builtin_##name##f(x, y...); } \
  template <class... T> double name(double x, T... y) { return __builtin_##name(x, y...); }
OVERLOADS(atan) OVERLOADS(copysign) OVERLOADS(cos) OVERLOADS(erf) OVERLOADS(exp) OVERLOADS(expm1)
OVERLOADS(fabs) OVERLOADS(floor) OVERLOADS(log) OVERLOADS(log1p) OVERLOADS(pow) OVERLOADS(sin)
OVERLOADS(fmod) OVERLOADS(sqrt) OVERLOADS(tanh)
}  // namespace math
using namespace math;
