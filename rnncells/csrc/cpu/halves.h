// Loads and stores of 16-bit numbers, for the float format: it takes such tensors as they are, and multiplies in float.
#pragma once

#include "simd.h"

namespace rnncells {
namespace {

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

RNNCELLS_INLINE Vec widened(Shorts x, Bfloat16) {
#if defined(__AVX512F__)  // GCC would convert it in halves
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
  return (Vec)(__builtin_convertvector(x, Bits) << 16);
#endif
}

// To the nearest, and ties to even, as torch rounds.
RNNCELLS_INLINE Shorts rounded(Vec x, Bfloat16) {
  const Bits nearest = ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest : Bits{} + 0x7fc0, Shorts);
}

#if defined(__AVX512F__)
RNNCELLS_INLINE Vec widened(Shorts x, Float16) { return (Vec)_mm512_cvtph_ps((__m256i)x); }
RNNCELLS_INLINE Shorts rounded(Vec x, Float16) { return (Shorts)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__F16C__)
RNNCELLS_INLINE Vec widened(Shorts x, Float16) { return (Vec)_mm256_cvtph_ps((__m128i)x); }
RNNCELLS_INLINE Shorts rounded(Vec x, Float16) { return (Shorts)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
RNNCELLS_INLINE Vec widened(Shorts x, Float16) { return (Vec)vcvt_f32_f16((float16x4_t)x); }
RNNCELLS_INLINE Shorts rounded(Vec x, Float16) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }
#else  // never reached: engine_for gives this build no float16
RNNCELLS_INLINE Vec widened(Shorts, Float16) { __builtin_trap(); }
RNNCELLS_INLINE Shorts rounded(Vec, Float16) { __builtin_trap(); }
#endif

template <class T>
using IfHalf = std::enable_if_t<std::is_same_v<T, Bfloat16> || std::is_same_v<T, Float16>, int>;

template <class T, IfHalf<T> = 0>
RNNCELLS_INLINE Vec load(const T* from, Index count = kLanes) {
  Shorts x{};
  if (count == kLanes) std::memcpy(&x, from, sizeof x);
  else std::memcpy(&x, from, count * sizeof(T));
  return widened(x, T{});
}

template <class T, IfHalf<T> = 0>
RNNCELLS_INLINE void store(T* to, Vec x, Index count = kLanes) {
  const Shorts numbers = rounded(x, T{});
  std::memcpy(to, &numbers, count * sizeof(T));
}

}  // namespace
}  // namespace rnncells
