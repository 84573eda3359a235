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

typedef double Wide __attribute__((vector_size(kLanes * sizeof(double))));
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

// Replaces the marked lanes, and only those, so that no lane's result depends on its neighbours.
template <class Exact>
RNNCELLS_INLINE Vec unless(Mask is_special, Vec y, Exact exact) {
  if (any(is_special))
    for (Index i = 0; i < kLanes; ++i) y[i] = is_special[i] ? exact(i) : y[i];
  return y;
}

// x = 2^n * m with m in [sqrt(1/2), sqrt(2)), for a positive normal x.
struct Binade {
  Mask n;
  Vec m;

  RNNCELLS_INLINE explicit Binade(Vec x)
      : n((Mask)((Bits)x - (Bits)splat(0.70710678118654752440)) >> kMantissa), m((Vec)((Bits)x - ((Bits)n << kMantissa))) {}
};

// For float. It works in double, so that a power which float can hold comes out exact.
RNNCELLS_INLINE Vec positive_pow(Vec x, Vec y, Mask& is_special) {
  const Binade parts(x);
  const Wide m = __builtin_convertvector(parts.m, Wide), s = (m - 1) / (m + 1);
  Wide log = {}, power = {};
  for (int i = 13; i > 0; i -= 2) log = log * (s * s) + 2. / i;
  const Wide exponent = __builtin_convertvector(y, Wide) * (__builtin_convertvector(parts.n, Wide) + log * s * 1.44269504088896340736);
  const Vec rough = __builtin_convertvector(exponent, Vec), rounded = rough + kRounder;
  const Wide r = (exponent - __builtin_convertvector(rounded - kRounder, Wide)) * 0.693147180559945309417;
  RNNCELLS_UNROLL
  for (int i = 10; i > 0; --i) power = (power + 1) * (r * (1. / i));
  is_special = ~((x >= Limits::min()) & (x < Limits::infinity()) & (magnitude(rough) < 120));
  return (Vec)((Bits) __builtin_convertvector(power + 1, Vec) + ((Bits)rounded << kMantissa));
}

// Base 2, which the tracer uses for exp2 and log2, has a shorter way.
RNNCELLS_INLINE Vec pow(Vec x, Vec y) {
  if (any(x != 2)) {
    Mask is_special = Mask{} - 1;
    const Vec usual = kIsFloat ? positive_pow(x, y, is_special) : x;
    return unless(is_special, usual, [&](Index i) { return std::pow(x[i], y[i]); });
  }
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

// exp(2r) = (r coth(r) + r) / (r coth(r) - r), and r coth(r) needs half the terms that exp does. Sigmoid and
// tanh divide anyway, so that quotient is free. This gives times * (r coth(r) - 1) + rest, for r = scale * x
// and |r| <= ln(2) / 4. It makes exp err by 5e-10 in float, a minimax fit, and 1e-17 in double.
RNNCELLS_INLINE Vec coth_series(Vec x, double scale, double times, Vec rest) {
  const double s = scale * scale, t = times * s;
  const double fitted[] = {t * 0.333332348, t * s * -0.0221275586};
  const double taylor[] = {t / 3, t * s / -45, t * s * s * 2 / 945, t * s * s * s / -4725, t * s * s * s * s * 2 / 93555,
                           t * s * s * s * s * s * -1382 / 638512875};
  return (x * x) * (kIsFloat ? polynomial(x * x, fitted) : polynomial(x * x, taylor)) + rest;
}

// x - n * times * ln(2). In float, one fused product is near enough: it errs by 2e-9 for each unit of n.
RNNCELLS_INLINE Vec reduced(Vec x, Vec n, Real times) {
  [[maybe_unused]] const Vec factor = splat(times * -kLn2);
#if defined(__AVX512F__)
  if constexpr (kIsFloat) return (Vec)_mm512_fmadd_ps((__m512)n, (__m512)factor, (__m512)x);
#elif defined(__AVX2__)
  if constexpr (kIsFloat) return (Vec)_mm256_fmadd_ps((__m256)n, (__m256)factor, (__m256)x);
#elif defined(__aarch64__)
  if constexpr (kIsFloat) return (Vec)vfmaq_f32((float32x4_t)x, (float32x4_t)n, (float32x4_t)factor);
#endif
  return x - n * (times * kLn2High) - n * (times * kLn2Low);
}

// Rounding with this leaves the exponent field of 2^n in the lowest bits.
constexpr Real kPowerRounder = kRounder + (Limits::max_exponent - 1);
RNNCELLS_INLINE Vec as_power(Vec rounded) { return (Vec)((Bits)rounded << kMantissa); }

// With exp(-x) = 2^(n - 1) * above / below, which overflows just where exp(-x) does.
RNNCELLS_INLINE Vec sigmoid(Vec x) {
  x = clamp(x, -kExpMost, 80);
  const Vec rounded = x * (-1 / kLn2) + (kPowerRounder - 1), r = reduced(x, rounded - (kPowerRounder - 1), -1);
  const Vec above = coth_series(r, 0.5, 2, 2 - r), below = above * Real(0.5) + r;
  return below / (as_power(rounded) * above + below);
}

// With exp(2x) = 2^n * half / (half - r). This form keeps the relative accuracy near 0, and never passes 1.
RNNCELLS_INLINE Vec tanh(Vec x) {
  x = clamp(x, -20, 20);
  const Vec rounded = x * (2 / kLn2) + kPowerRounder, r = reduced(x, rounded - kPowerRounder, 0.5);
  const Vec half = coth_series(r, 1, 0.5, r * Real(0.5) + Real(0.5)), power = as_power(rounded);
  return ((power - 1) * half + r) / ((power + 1) * half - r);
}

// log(m) = 2 atanh((m - 1) / (m + 1)) by its series.
RNNCELLS_INLINE Vec log(Vec x) {
  const Mask is_denormal = x < Limits::min();
  const auto [n, m] = Binade(is_denormal ? x * kLift : x);
  const Vec s = (m - 1) / (m + 1);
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

// The next four are vectorized in float. In double they call libm for each lane.

// sin(x + quarters * pi / 2), by Taylor's series within pi / 4 of a multiple of pi / 2.
RNNCELLS_INLINE Vec sine(Vec x, Integer quarters) {
  const Vec rounded = x * Real(0.636619772367581343) + kRounder;
  const Wide n = __builtin_convertvector(rounded - kRounder, Wide);  // its product with the first part is exact
  const Vec r = __builtin_convertvector(__builtin_convertvector(x, Wide) - n * 1.57079632673412561417 - n * 6.07710050650619224932e-11, Vec);
  constexpr double odd[] = {1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880};
  constexpr double even[] = {1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800};
  const Mask quarter = (Mask)rounded + quarters;
  const Vec near = (quarter & 1) != 0 ? polynomial(r * r, even) : r * polynomial(r * r, odd);
  return (quarter & 2) != 0 ? -near : near;
}

RNNCELLS_INLINE Mask is_far(Vec x) { return kIsFloat ? magnitude(x) > 1e5 : Mask{} - 1; }
RNNCELLS_INLINE Vec sin(Vec x) { return unless(is_far(x), kIsFloat ? sine(x, 0) : x, [&](Index i) { return std::sin(x[i]); }); }
RNNCELLS_INLINE Vec cos(Vec x) { return unless(is_far(x), kIsFloat ? sine(x, 1) : x, [&](Index i) { return std::cos(x[i]); }); }

// Taylor's series, after taking out the nearest multiple of pi / 4.
RNNCELLS_INLINE Vec atan(Vec x) {
  if constexpr (!kIsFloat) return RNNCELLS_LANES(std::atan(x[i]));
  const Vec a = magnitude(x);
  const Mask is_steep = a > Real(2.41421356), is_flat = a < Real(0.41421356);
  const Vec t = (is_steep ? splat(-1) : is_flat ? a : a - 1) / (is_steep ? a : is_flat ? splat(1) : a + 1);
  constexpr double series[] = {1, -1. / 3, 1. / 5, -1. / 7, 1. / 9, -1. / 11, 1. / 13, -1. / 15, 1. / 17};
  const Vec taken = is_steep ? splat(1.57079632679489662) : is_flat ? Vec{} : splat(0.78539816339744831);
  return with_sign(taken + t * polynomial(t * t, series), x);
}

// Least-squares fits of erf(x) / x up to 1, and of log(1 - erf(x)) from 1 to 4. Both err by 1.4e-9 at most.
RNNCELLS_INLINE Vec erf(Vec x) {
  if constexpr (!kIsFloat) return RNNCELLS_LANES(std::erf(x[i]));
  constexpr double near[] = {1.128379166, -0.3761262689, 0.1128359734, -0.02685432422, 0.005189303576, -0.0008018782197, 7.882255081e-05};
  constexpr double far[] = {-1.84960552, -2.63896722, -0.843110222, -0.0415504062, 0.0100210027, -0.00198732816, 0.000278111764, -1.96820477e-05};
  const Vec a = clamp(magnitude(x), 0, 4);
  const Exponential tail(polynomial(a - 1, far));
  return with_sign(a < 1 ? a * polynomial(a * a, near) : 1 - (tail.power() * tail.rest + tail.power()), x);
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
