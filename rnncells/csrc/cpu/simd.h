// Vectors of RNNCELLS_REAL, as wide as the instruction set that this file is compiled for.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "program.h"

#define RNNCELLS_INLINE inline __attribute__((always_inline))
#define RNNCELLS_UNROLL _Pragma("GCC unroll 16")

namespace rnncells {
namespace {  // each type and each instruction set has its own copy

using Real = RNNCELLS_REAL;
constexpr bool kIsFloat = sizeof(Real) == 4;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

constexpr Index kLanes = kVectorBytes / sizeof(Real);
constexpr Index kLineBytes = 64, kLine = kLineBytes / sizeof(Real);

using Integer = std::conditional_t<kIsFloat, std::int32_t, std::int64_t>;
typedef Real Vec __attribute__((vector_size(kVectorBytes)));
typedef Integer Mask __attribute__((vector_size(kVectorBytes)));
typedef std::make_unsigned_t<Integer> Bits __attribute__((vector_size(kVectorBytes)));
typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index vectors_in(Index width) { return ceil_div(width, kLanes); }

// A row stride of an odd number of cache lines, which spreads a column over all cache sets.
constexpr Index padded_stride(Index width) { return (ceil_div(width, kLine) | 1) * kLine; }

RNNCELLS_INLINE Vec splat(Real x) { return x - Vec{}; }
RNNCELLS_INLINE Vec load(const Real* from) { return *reinterpret_cast<const Unaligned*>(from); }
RNNCELLS_INLINE void store(Real* to, Vec x) { *reinterpret_cast<Unaligned*>(to) = x; }

template <std::size_t... I>
constexpr Mask lane_numbers(std::index_sequence<I...>) { return Mask{Integer(I)...}; }
constexpr Mask kLaneNumbers = lane_numbers(std::make_index_sequence<kLanes>());

// The first `count` lanes; memory past them is not touched, and the other lanes load as zero.
RNNCELLS_INLINE Vec load(const Real* from, Index count) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat) return (Vec)_mm512_maskz_loadu_ps((1u << count) - 1, from);
  else return (Vec)_mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  return (Vec)_mm256_maskload_ps((const float*)from, (__m256i)(kLaneNumbers < Integer(count)));
#else
  if (count == kLanes) return load(from);
  Vec x{};
#if defined(__aarch64__)  // a load for each lane; the plain loop goes through the stack
  RNNCELLS_UNROLL
  for (Index i = 0; i < kLanes - 1; ++i)
    if (i < count) x[i] = from[i];
#else
  for (Index i = 0; i < count; ++i) x[i] = from[i];
#endif
  return x;
#endif
}

RNNCELLS_INLINE void store(Real* to, Vec x, Index count) {
#if defined(__AVX512F__)
  if constexpr (kIsFloat) _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)x);
  else _mm512_mask_storeu_pd(to, (1u << count) - 1, (__m512d)x);
#else
  if (count == kLanes) return store(to, x);  // AVX2's masked store is very slow on AMD
  const char* from = reinterpret_cast<const char*>(&x);
  RNNCELLS_UNROLL
  for (Index part = kLanes / 2; part > 0; part /= 2)
    if (count & part) std::memcpy(to, from, part * sizeof(Real)), to += part, from += part * sizeof(Real);
#endif
}

// Lane i is lane (Step * i) ^ Flip of a followed by b.
template <int Step, int Flip, std::size_t... I>
RNNCELLS_INLINE Vec pick(Vec a, Vec b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Step * I ^ Flip)...);
#else
  return __builtin_shuffle(a, b, Mask{Integer(Step * I ^ Flip)...});
#endif
}

// The even, or the odd, lanes of a and then of b.
RNNCELLS_INLINE Vec evens(Vec a, Vec b) { return pick<2, 0>(a, b, std::make_index_sequence<kLanes>()); }
RNNCELLS_INLINE Vec odds(Vec a, Vec b) { return pick<2, 1>(a, b, std::make_index_sequence<kLanes>()); }

// Combines all lanes, neighbours first; every lane holds the result.
template <int Distance = 1, class V, class Combine>
RNNCELLS_INLINE V across_lanes(V x, Combine combine) {
  x = combine(x, (V)pick<1, Distance>((Vec)x, (Vec)x, std::make_index_sequence<kLanes>()));
  if constexpr (2 * Distance < kLanes) return across_lanes<2 * Distance>(x, combine);
  else return x;
}

RNNCELLS_INLINE bool any(Mask x) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)x);
#elif defined(__aarch64__)
  return ((uint64x2_t)vpmaxq_u32((uint32x4_t)x, (uint32x4_t)x))[0];
#else
  return across_lanes(x, [](Mask a, Mask b) { return a | b; })[0];
#endif
}

// Keeps the compiler from fusing a product into the sum that reads it. torch rounds each product,
// so that a * b + a * -b is exactly zero, as is 0.1 * 10 + -1.
RNNCELLS_INLINE Vec unfused(Vec x) {
#if defined(__SSE2__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#else
  asm("" : "+m"(x));
#endif
  return x;
}

// Of the lanes of a and b in runs of Size, takes turns between their even runs, or their odd ones.
template <int Size, bool Odd, std::size_t... I>
RNNCELLS_INLINE Vec interleave(Vec a, Vec b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((I & ~Size) + Odd * Size + (I & Size ? kLanes : 0))...);
#else
  return __builtin_shuffle(a, b, Mask{Integer((I & ~Size) + Odd * Size + (I & Size ? kLanes : 0))...});
#endif
}

template <int Size, bool Odd>
RNNCELLS_INLINE Vec interleave(Vec a, Vec b) { return interleave<Size, Odd>(a, b, std::make_index_sequence<kLanes>()); }

// Only the last round crosses the halves of an AVX2 vector, which is slow.
template <int Size = 1>
RNNCELLS_INLINE void transpose(Vec (&x)[kLanes]) {
  RNNCELLS_UNROLL
  for (Index i = 0; i < kLanes; ++i)
    if (!(i & Size)) {
      const Vec a = x[i], b = x[i + Size];
      x[i] = interleave<Size, false>(a, b), x[i + Size] = interleave<Size, true>(a, b);
    }
  if constexpr (2 * Size < kLanes) transpose<2 * Size>(x);
}

// Limits x, and keeps NaN. x86's min and max give their second operand when either is NaN, and Arm's give NaN.
RNNCELLS_INLINE Vec clamp(Vec x, Real least, Real most) {
  const Vec low = splat(least), high = splat(most);
#if defined(__AVX512F__)
  if constexpr (kIsFloat) return (Vec)_mm512_min_ps((__m512)high, _mm512_max_ps((__m512)low, (__m512)x));
#elif defined(__AVX2__)
  if constexpr (kIsFloat) return (Vec)_mm256_min_ps((__m256)high, _mm256_max_ps((__m256)low, (__m256)x));
#elif defined(__aarch64__)
  if constexpr (kIsFloat) return (Vec)vminq_f32((float32x4_t)high, vmaxq_f32((float32x4_t)low, (float32x4_t)x));
  else return (Vec)vminq_f64((float64x2_t)high, vmaxq_f64((float64x2_t)low, (float64x2_t)x));
#endif
  x = low > x ? low : x;
  return high < x ? high : x;
}

// Denormal numbers, which a decaying state soon reaches, take a hundred cycles on some processors.
class FlushDenormals {
 public:
#if defined(__SSE2__)
  explicit FlushDenormals(bool is_on) : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | (is_on ? 0x8040 : 0)); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  explicit FlushDenormals(bool is_on) {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | is_on << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
  explicit FlushDenormals(bool) {}
#endif

 private:
  std::uint64_t saved_ = 0;
};

}  // namespace
}  // namespace rnncells
