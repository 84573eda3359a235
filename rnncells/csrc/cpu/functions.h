// Elementwise functions on vectors. NaN and infinity propagate as in torch.
#pragma once

#include <cmath>
#include <limits>

#include "simd.h"

// A vector whose lane i is `expression`.
#define RNNCELLS_LANES(expression)                            \
  [&] {                                                       \
    Vec result;                                               \
    for (Index i = 0; i < kLanes; ++i) result[i] = expression; \
    return result;                                            \
  }()

namespace rnncells {
namespace {

using Limits = std::numeric_limits<Real>;
constexpr int kMantissa = Limits::digits - 1;
constexpr Real kLn2 = 0.693147180559945309417;
constexpr Real kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;  // n * high is exact
constexpr Real kRounder = Real(3) * (Integer{1} << (kMantissa - 1));  // adding it rounds to a whole number
// exp rounds to zero below the first of these, and is infinite at the second.
constexpr Real kExpLeast = (Limits::min_exponent - Limits::digits - 1) * kLn2;
constexpr Real kExpMost = (Limits::max_exponent + Real(0.25)) * kLn2;
constexpr Real kLiftBits = 64, kLift = 0x1p64;  // makes any denormal number a normal one

RNNCELLS_INLINE Vec truth(Mask x) { return x ? splat(1) : Vec{}; }
RNNCELLS_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x << 1 >> 1); }
RNNCELLS_INLINE Vec with_sign(Vec positive, Vec x) { return (Vec)((Bits)positive | ((Bits)x ^ (Bits)magnitude(x))); }

// Tests the bits, so that a denormal number is true even where those are flushed.
RNNCELLS_INLINE Mask is_nonzero(Vec x) { return (Bits)x << 1 != 0; }

template <std::size_t N>
RNNCELLS_INLINE Vec polynomial(Vec x, const double (&coefficients)[N]) {
  Vec sum = splat(coefficients[N - 1]);
  RNNCELLS_UNROLL
  for (int i = N - 2; i >= 0; --i) sum = sum * x + Real(coefficients[i]);
  return sum;
}

// exp(x) = 2^n * (1 + rest). The relative error of rest is 1.4e-8 in float, a minimax fit on
// |r| <= ln(2) / 2, and 1e-17 in double, by Taylor's series; rounding comes on top.
struct Exponential {
  Vec rounded, rest;  // rounded is n + kRounder

  RNNCELLS_INLINE explicit Exponential(Vec x) : rounded(x * Real(1 / 0.693147180559945309417) + kRounder) {
    const Vec n = rounded - kRounder, r = x - n * kLn2High - n * kLn2Low;
    constexpr double fitted[] = {0.499999981, 0.166665432, 0.0416672018, 0.00836658035, 0.00138825099};
    constexpr double taylor[] = {1. / 2,       1. / 6,        1. / 24,        1. / 120,
                                 1. / 720,     1. / 5040,     1. / 40320,     1. / 362880,
                                 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    rest = r + r * r * (kIsFloat ? polynomial(r, fitted) : polynomial(r, taylor));
  }

  // 2^n times a power of two. The result has to be a normal number.
  RNNCELLS_INLINE Vec power(Vec times = splat(1)) const { return (Vec)(((Bits)rounded << kMantissa) + (Bits)times); }

  // 2^n alone may overflow before the result does, or be denormal, so a factor of it is applied last.
  RNNCELLS_INLINE Vec value() const {
    const Mask is_large = rounded > kRounder;
    const Vec scale = power(is_large ? splat(0.5) : splat(kLift));
    return (scale * rest + scale) * (is_large ? splat(2) : splat(1 / kLift));
  }
};

// An underflow is slow, so lanes that are sure to give zero compute exp(0) instead.
RNNCELLS_INLINE Vec exp(Vec x) {
  if (__builtin_expect(!any(magnitude(x) > 80), 1)) {  // the same bits, in half the instructions
    const Exponential e(x);
    return e.power() * e.rest + e.power();
  }
  const Mask is_zero = x < kExpLeast;
  return is_zero ? Vec{} : Exponential(is_zero ? Vec{} : clamp(x, kExpLeast, kExpMost)).value();
}

// Base 2, which the tracer uses for exp2 and log2, is vectorized. Any other calls libm for each lane.
RNNCELLS_INLINE Vec pow(Vec x, Vec y) {
  if (any(x != 2)) return RNNCELLS_LANES(std::pow(x[i], y[i]));
  y = clamp(y, kExpLeast / kLn2 - 1, Limits::max_exponent);
  const Vec whole = (y + kRounder) - kRounder;
  Exponential e((y - whole) * kLn2);
  e.rounded += whole;
  return e.value();
}

// For x up to 80, past which 2^n may overflow.
RNNCELLS_INLINE Vec bounded_expm1(Vec x) {
  const Exponential e(x);
  return e.power() * e.rest + (e.power() - 1);
}

RNNCELLS_INLINE Vec expm1(Vec x) { return x > 80 ? exp(x) : bounded_expm1(clamp(x, -80, 80)); }

RNNCELLS_INLINE Vec sigmoid(Vec x) {
  const Exponential e(clamp(-x, -80, kExpMost));
  return 1 / (e.power(splat(0.5)) * (e.rest * 2 + 2) + 1);  // 2^n alone may overflow before exp does
}

// Going through expm1 keeps the relative accuracy near 0.
RNNCELLS_INLINE Vec tanh(Vec x) {
  const Vec e = bounded_expm1(clamp(x + x, -40, 40));
  return e / (e + 2);
}

// x = 2^n * m with m in [sqrt(1/2), sqrt(2)), and log(m) = 2 atanh((m - 1) / (m + 1)) by its series.
RNNCELLS_INLINE Vec log(Vec x) {
  const Mask is_denormal = x < Limits::min();
  const Bits normal = (Bits)(is_denormal ? x * kLift : x);
  const Mask n = (Mask)(normal - (Bits)splat(0.70710678118654752440)) >> kMantissa;
  const Vec m = (Vec)(normal - ((Bits)n << kMantissa)), s = (m - 1) / (m + 1);
  constexpr double few[] = {2., 2. / 3, 2. / 5, 2. / 7, 2. / 9};
  constexpr double many[] = {2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
  const Vec series = kIsFloat ? polynomial(s * s, few) : polynomial(s * s, many);
  const Vec finite = (__builtin_convertvector(n, Vec) - truth(is_denormal) * kLiftBits) * kLn2 + s * series;
  const Vec other = x == 0 ? splat(-Limits::infinity()) : x > 0 ? x : splat(Limits::quiet_NaN());
  return (x > 0) & (x < Limits::infinity()) ? finite : other;
}

// The second term restores what rounding 1 + x lost.
RNNCELLS_INLINE Vec log1p(Vec x) {
  const Vec u = x + 1;
  return log(u) + ((u > 0) & (u < Limits::infinity()) ? (x - (u - 1)) / u : Vec{});
}

// While the quotient's whole part is exactly representable, rounding can only make it too large by one,
// and a fused multiply-add then gives the remainder exactly.
RNNCELLS_INLINE Vec fmod(Vec x, Vec y) {
#if defined(__FMA__) || defined(__aarch64__)
  constexpr Real kMostQuotient = Integer{1} << (kMantissa - 1);
  const Vec a = magnitude(x), b = magnitude(y), quotient = a / b;
  if (!any((quotient >= kMostQuotient) & (b > 0))) {
    const Vec nearest = (quotient + kRounder) - kRounder, whole = nearest - truth(nearest > quotient);
    const Vec rest = RNNCELLS_LANES(std::fma(-whole[i], b[i], a[i]));
    return a < b ? x : with_sign(rest < 0 ? rest + b : rest, x);
  }
#endif
  return RNNCELLS_LANES(std::fmod(x[i], y[i]));
}

}  // namespace
}  // namespace rnncells
