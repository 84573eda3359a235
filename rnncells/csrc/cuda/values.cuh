// Number formats, and the elementwise operations on a thread's share of a value.
#pragma once

enum Format { HALF, BFLOAT, TF32, SINGLE, DOUBLE };
constexpr Format FORMAT = Format(FORMAT_NUMBER);
constexpr bool IS_16_BIT = FORMAT == HALF || FORMAT == BFLOAT;

template <bool CONDITION, class A, class B> struct Either { using Type = A; };
template <class A, class B> struct Either<false, A, B> { using Type = B; };

using Index = long long;
using Short = unsigned short;                            // the bits of a float16 or a bfloat16
using Real = Either<FORMAT == DOUBLE, double, float>::Type;  // the state, sums and arithmetic
using Stored = Either<IS_16_BIT, Short, Real>::Type;     // the call's tensors

// Two neighbouring units of one batch row. A value of width 1 is in both, in every thread.
struct Pair {
  Real a, b;
  Pair() = default;
  DEVICE Pair(Real a, Real b) : a(a), b(b) {}
  DEVICE Pair(Real x) : a(x), b(x) {}
};

// A pair as memory holds it: Joined takes one access, Apart two. It is converted only when used,
// since converting it at once would stall until the load arrives.
template <class T> struct alignas(2 * sizeof(T)) Joined { T a, b; };
template <> struct Joined<Short> { unsigned bits; };
template <class T> struct Apart { T a, b; };

DEVICE Real widen(Real x) { return x; }
DEVICE Real widen(Short x) {
  return FORMAT == HALF ? float_from_half(x) : float_from_bits(unsigned(x) << 16);
}
template <class T> DEVICE Pair widen(Apart<T> x) { return {widen(x.a), widen(x.b)}; }
DEVICE Pair widen(Joined<Real> x) { return {x.a, x.b}; }
DEVICE Pair widen(Joined<Short> x) { return {widen(Short(x.bits)), widen(Short(x.bits >> 16))}; }

DEVICE void narrow(Joined<Real>& y, Pair x) { y = {x.a, x.b}; }
DEVICE void narrow(Apart<Real>& y, Pair x) { y = {x.a, x.b}; }
DEVICE void narrow(Joined<Short>& y, Pair x) {
  y.bits = FORMAT == HALF ? pack_halves(x.a, x.b) : pack_bfloats(x.a, x.b);
}
DEVICE void narrow(Apart<Short>& y, Pair x) {
  Joined<Short> both;
  narrow(both, x);
  y = {Short(both.bits), Short(both.bits >> 16)};
}

// Rounds to TF32. Tensor cores would truncate instead, which biases every product.
DEVICE Real as_operand(Real x) { return FORMAT == TF32 ? round_to_tf32(x) : x; }

DEVICE Real infinity() { return float_from_bits(0x7f800000u); }
DEVICE Real not_a_number() { return float_from_bits(0x7fc00000u); }

constexpr float LOG2_E = 1.44269504089f;

DEVICE double logistic(double x) { return 1 / (1 + exp(-x)); }
// Scaled by a quarter, since the fast reciprocal flushes denormal results: log(sigmoid(-88)) stays finite.
DEVICE float logistic(float x) {
  return 0.25f * fast_reciprocal(0.25f + 0.25f * fast_exp2(-LOG2_E * x));
}

DEVICE double hyperbolic_tangent(double x) { return tanh(x); }

// Branch-free. Under 0.3 the series errs by less than 2e-9.
DEVICE float hyperbolic_tangent(float x) {
  const float s = x * x, e = fast_exp2(-2 * LOG2_E * fabs(x));
  const float tail = -17.f / 315 + s * (62.f / 2835 - s * (1382.f / 155925));
  const float near = x * (1 + s * (-1.f / 3 + s * (2.f / 15 + s * tail)));
  const float far = copysign((1 - e) * fast_reciprocal(1 + e), x);
  return s < 0.09f ? near : far;
}

// The operators and functions that SPELLINGS in backends/cuda/source.py uses.
#define UNARY(name, formula)                           \
  DEVICE Pair name(Pair p) {                           \
    auto f = [](Real x) -> Real { return formula; };   \
    return {f(p.a), f(p.b)};                           \
  }
#define BINARY(name, formula)                                  \
  DEVICE Pair name(Pair p, Pair q) {                           \
    auto f = [](Real x, Real y) -> Real { return formula; };   \
    return {f(p.a, q.a), f(p.b, q.b)};                         \
  }
BINARY(operator+, x + y)
BINARY(operator-, x - y)
BINARY(operator*, x * y)
BINARY(operator/, x / y)
BINARY(maximum, x > y || x != x ? x : y)
BINARY(minimum, x < y || x != x ? x : y)
BINARY(lt, x < y)
BINARY(le, x <= y)
BINARY(eq, x == y)
BINARY(pow, pow(x, y))
BINARY(fmod, fmod(x, y))
UNARY(neg, -x)
UNARY(abs, fabs(x))
UNARY(floor, floor(x))
UNARY(sqrt, sqrt(x))
UNARY(exp, exp(x))
UNARY(expm1, expm1(x))
UNARY(log, log(x))
UNARY(log1p, log1p(x))
UNARY(sin, sin(x))
UNARY(cos, cos(x))
UNARY(atan, atan(x))
UNARY(erf, erf(x))
UNARY(sigmoid, logistic(x))
UNARY(tanh, hyperbolic_tangent(x))
UNARY(tanh_of_16_bits, rough_tanh(x))  // errs by no more than rounding to float16 does

DEVICE Pair where(Pair condition, Pair x, Pair y) {
  return {condition.a != 0 ? x.a : y.a, condition.b != 0 ? x.b : y.b};
}

DEVICE Pair select(bool condition, Pair x, Pair y) { return where(Real(condition), x, y); }

DEVICE Pair shuffle_xor(Pair x, int mask) {
  return {shuffle_xor(x.a, mask), shuffle_xor(x.b, mask)};
}
