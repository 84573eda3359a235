// The inner loops of tiles on NEON, whose multiply-adds take their factor from any lane of a register.
// No factor is broadcast, and one load can serve several. tools/arm_loops.py checks what compilers make of this.
#pragma once

#include "format.h"

#if defined(__aarch64__) && (defined(RNNCELLS_SDOT) || !defined(RNNCELLS_INT8))
#define RNNCELLS_BY_LANE

namespace rnncells {
namespace {

// Calls `use` with 0 to N - 1 as compile-time constants, which an instruction's lane has to be.
template <int N, class Use>
RNNCELLS_INLINE void repeat(Use use) {
  if constexpr (N > 0) repeat<N - 1>(use), use(std::integral_constant<int, N - 1>());
}

// `factors` is a vector of words, or one word, which a register holds in lane 0.
template <int Lane, class Factors>
RNNCELLS_INLINE Vec multiply_add_lane(Vec sum, Factors factors, Vec weights) {
#define X(instruction) asm volatile(instruction : "+w"(sum) : "w"(weights), "w"(factors), "i"(Lane))
#if defined(RNNCELLS_BFLOAT16)
  X(RNNCELLS_EXTENSION "bfdot %0.4s, %1.8h, %2.2h[%3]");
#elif defined(RNNCELLS_SDOT)
  X(RNNCELLS_EXTENSION "sdot %0.4s, %1.16b, %2.4b[%3]");
#else
  if constexpr (kIsFloat) X("fmla %0.4s, %1.4s, %2.s[%3]");
  else X("fmla %0.2d, %1.2d, %2.d[%3]");
#endif
#undef X
  return sum;
}

// Compilers would spend another instruction on the addition.
RNNCELLS_INLINE void prefetch(const char* start, Index offset) { asm volatile("prfm pldl2keep, [%0, %1]" : : "r"(start), "r"(offset)); }

// sums[r][v] = multiply_add(r, sums[r][v], vector v of b). Only one vector of b is held at a time.
template <int R, int V, class MultiplyAdd>
RNNCELLS_INLINE void add_products(Vec (&sums)[R][V], const Real* b, MultiplyAdd multiply_add) {
  repeat<V>([&](auto v) __attribute__((always_inline)) {
    asm volatile("" : : : "memory");  // keeps each load next to its use; otherwise compilers move them up, and spill sums
    const Vec weights = load(b + v * kLanes);
    repeat<R>([&](auto r) __attribute__((always_inline)) { sums[r][v] = multiply_add(r, sums[r][v], weights); });
  });
}

// Adds the products of one row of b. Row r's factor is the word at `address(r)`. The first `Adjacent` lie in line.
template <int Adjacent = 0, int R, int V, class Address>
RNNCELLS_INLINE void add_row(Vec (&sums)[R][V], const Real* b, Address address) {
  constexpr int kInVectors = Adjacent / kLanes * kLanes;
  Vec vectors[R];
  Real words[R];
  repeat<R>([&](auto r) __attribute__((always_inline)) {
    if constexpr (r >= kInVectors) std::memcpy(&words[r], address(r), sizeof(Real));
    else if constexpr (r % kLanes == 0) vectors[r / kLanes] = load(address(r));
  });
  add_products(sums, b, [&](auto r, Vec sum, Vec weights) __attribute__((always_inline)) {
    if constexpr (r >= kInVectors) return multiply_add_lane<0>(sum, words[r], weights);
    else return multiply_add_lane<r % kLanes>(sum, vectors[r / kLanes], weights);
  });
}

// For factors that lie in line along the depth: one vector of them serves kLanes rows of b.
template <int R, int V>
RNNCELLS_INLINE void accumulate_along(Vec (&sums)[R][V], const Real* a, Index a_row, const Real* b, Index b_step,
                                      Index depth, const char*& ahead, Index ahead_step) {
  // Four pipes with a latency of four cycles need 16 sums, so a small tile keeps several sets of them.
  constexpr int kSets = R * V <= 4 ? kLanes : 2 * R * V + R < kRegisters ? 2 : 1;
  Vec sets[kSets][R][V];
  repeat<kSets * R * V>([&](auto i) __attribute__((always_inline)) {
    sets[i / (R * V)][i / V % R][i % V] = i < R * V ? sums[i / V % R][i % V] : Vec{};
  });
  for (const Real* end = a + depth / kLanes * kLanes; a != end; a += kLanes) {
    Vec factors[R];
    repeat<R>([&](auto r) __attribute__((always_inline)) { factors[r] = load(a + r * a_row); });
    repeat<kLanes>([&](auto k) __attribute__((always_inline)) {
      add_products(sets[k % kSets], b, [&](auto r, Vec sum, Vec weights) __attribute__((always_inline)) {
        return multiply_add_lane<decltype(k)::value>(sum, factors[r], weights);
      });
      b += b_step;
      if constexpr (kSets == 1) prefetch(ahead, k * ahead_step);
    });
    if constexpr (kSets == 1) ahead += kLanes * ahead_step;
  }
  for (Index k = 0; k < depth % kLanes; ++k, ++a, b += b_step) add_row(sets[0], b, [&](int r) { return a + r * a_row; });
  repeat<kSets * R * V>([&](auto i) __attribute__((always_inline)) {
    Vec &sum = sums[i / V % R][i % V], part = sets[i / (R * V)][i / V % R][i % V];
    sum = i < R * V ? part : add_sums(sum, part);
  });
}

// For factors that lie in line across the rows, as a weight gradient's do.
template <int R, int V>
RNNCELLS_INLINE void accumulate_across(Vec (&sums)[R][V], const Real* a, Index a_step, const Real* b, Index b_step, Index depth) {
  Vec own[R][V];  // GCC would store to the caller's array in every pass
  repeat<R * V>([&](auto i) __attribute__((always_inline)) { own[i / V][i % V] = sums[i / V][i % V]; });
#pragma GCC unroll 2
  for (; depth > 0; --depth, a += a_step, b += b_step) add_row<R>(own, b, [&](int r) { return a + r; });
  repeat<R * V>([&](auto i) __attribute__((always_inline)) { sums[i / V][i % V] = own[i / V][i % V]; });
}

}  // namespace
}  // namespace rnncells

#endif
