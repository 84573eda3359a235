// The instructions of a map. Each runs over a tile: some rows, each a run of vectors.
#pragma once

#include "../chain.h"
#include "loops.h"

namespace rnncells::shaped {
namespace {

// Where a tile lies. In a register, or in memory that is read as one, `column` is from one vector to
// the next, and 0 repeats a vector. Otherwise it is from one number to the next.
struct Operand {
  Real* const* base;
  Index offset, row, column;
  RNNCELLS_INLINE Real* start() const { return *base + offset; }
};

struct Tile {
  Index rows, columns;
  Index counts[3][2];   // of the outer and the inner loop, for each Order
  std::uint64_t moved;  // as in Odometer

  void resize(Index new_rows, Index new_columns) {
    const Index vectors = vectors_in(columns = new_columns);
    counts[0][0] = counts[2][1] = rows = new_rows, counts[0][1] = counts[2][0] = vectors;
    counts[1][0] = 1, counts[1][1] = rows * vectors;
  }
};
enum Order { kByRows, kAsOneRow, kByColumns };

struct Instruction {
  void (*run)(const Instruction&, const Tile&);
  Operand to, a, b, c;
  Order order;
  std::uint64_t summed;  // the axes along which a sum stays in place; it starts afresh until one has moved
  bool adds;
  // For a tile of one vector. It takes the last result in a register, which is quicker than through memory.
  Vec (*follow)(const Instruction&, Vec last);
};

// For kByColumns, `row` and `column` have traded places.
template <int Arity, class Function>
RNNCELLS_INLINE void elementwise(const Instruction& x, const Tile& tile, Function function) {
  constexpr Index kTogether = 4;  // independent vectors, which hide the function's latency
  const Operand &second = Arity > 1 ? x.b : x.a, &third = Arity > 2 ? x.c : x.a;
  const Index outer = tile.counts[x.order][0], inner = tile.counts[x.order][1];
  const Index dt = x.to.column, da = x.a.column, db = second.column, dc = third.column;
  for (Index r = 0; r < outer; ++r) {
    Real* to = x.to.start() + r * x.to.row;
    const Real *a = x.a.start() + r * x.a.row, *b = second.start() + r * second.row, *c = third.start() + r * third.row;
    Index left = inner;
    for (; left >= kTogether; left -= kTogether, to += kTogether * dt, a += kTogether * da, b += kTogether * db, c += kTogether * dc) {
      Vec results[kTogether];
      RNNCELLS_UNROLL
      for (Index i = 0; i < kTogether; ++i) results[i] = function(load(a + i * da), load(b + i * db), load(c + i * dc));
      RNNCELLS_UNROLL
      for (Index i = 0; i < kTogether; ++i) store(to + i * dt, results[i]);
    }
    _Pragma("GCC unroll 1") for (; left > 0; --left, to += dt, a += da, b += db, c += dc) store(to, function(load(a), load(b), load(c)));
  }
}

using Run = void (*)(const Instruction&, const Tile&);
using Follow = Vec (*)(const Instruction&, Vec);

// Operand number `Last` is the last result; with kNone, none is.
template <Op Operation, int Last>
Vec on_vector(const Instruction& x, Vec last) {
  constexpr int kArity = Formula<Operation>::kArity;
  const Vec a = Last == 0 ? last : load(x.a.start());
  const Vec b = Last == 1 ? last : kArity > 1 ? load(x.b.start()) : a, c = Last == 2 ? last : kArity > 2 ? load(x.c.start()) : a;
  const Vec result = Formula<Operation>::of(a, b, c);
  return store(x.to.start(), result), result;
}

template <Op Operation>
void on_tile(const Instruction& x, const Tile& tile) {
  elementwise<Formula<Operation>::kArity>(x, tile, [](Vec a, Vec b, Vec c) __attribute__((always_inline)) { return Formula<Operation>::of(a, b, c); });
}

template <Op Operation, int Last>
constexpr Follow kOnVector = on_vector<Operation, Last < Formula<Operation>::kArity && !is_rare(Operation) ? Last : kNone>;

struct Function {
  Run on_tile;
  Follow on_vector[4];  // by 1 + Last
};

constexpr Function kFunctions[] = {
#define X(name, ...) {on_tile<Op::name##_>, {kOnVector<Op::name##_, kNone>, kOnVector<Op::name##_, 0>, kOnVector<Op::name##_, 1>, kOnVector<Op::name##_, 2>}},
    RNNCELLS_ELEMENTWISE(X)
#undef X
};

// One vector for each row, from a number that its columns share.
inline void read_repeated(const Instruction& x, const Tile& tile) {
  Real* to = x.to.start();
  const Real* from = x.a.start();
  const Index step = x.a.row, rows = step ? tile.rows : 1;
  for (Index r = 0; r < rows; ++r) store(to + r * kLanes, splat(from[r * step]));
}

// `move` for memory whose rows are adjacent, in squares. The last square overlaps the one before.
template <bool Reads>
RNNCELLS_INLINE void turn(Real* near, Index near_row, Real* far, Index far_column, Index rows, Index columns) {
  for (Index next = 0; next < rows; next += kLanes)
    for (Index j = 0, r = std::min(next, rows - kLanes); j < columns; j += kLanes) {
      Vec square[kLanes];
      auto outside = [&](Index i) { return far + r + std::min(j + i, columns - 1) * far_column; };
      RNNCELLS_UNROLL
      for (Index i = 0; i < kLanes; ++i) square[i] = load(Reads ? outside(i) : near + (r + i) * near_row + j);
      transpose(square);
      RNNCELLS_UNROLL
      for (Index i = kLanes - 1; i >= 0; --i) store(Reads ? near + (r + i) * near_row + j : outside(i), square[i]);  // a real column is last
    }
}

// Moves numbers between a register and memory of any strides, and touches no others in memory.
template <bool Reads>
void move(const Instruction& x, const Tile& tile) {
  const Operand inside = Reads ? x.to : x.a, outside = Reads ? x.a : x.to;
  const Index rows = Reads && !outside.row ? 1 : tile.rows, columns = tile.columns;
  Real *near = inside.start(), *far = outside.start();
  if (outside.column == 1) {
    for (Index r = 0; r < rows; ++r, near += inside.row, far += outside.row) {
      const Real* from = near;
      Index j = 0;
      for (; j + kLanes <= columns; j += kLanes, from += inside.column) Reads ? store(near + j, load(far + j)) : store(far + j, load(from));
      if (j == columns) continue;
      if (Reads) store(near + j, load(far + j, columns - j));
      else if (j) store(far + columns - kLanes, load(inside.column ? near + columns - kLanes : near));
      else store(far, load(near), columns);
    }
    return;
  }
  if (outside.row == 1 && inside.column && rows >= kLanes) return turn<Reads>(near, inside.row, far, outside.column, rows, columns);
  for (Index r = 0, step = inside.column != 0; r < rows; ++r) {
    Real *a = near + r * inside.row, *b = far + r * outside.row;
    for (Index j = 0; j < columns; ++j, a += step, b += outside.column) Reads ? *a = *b : *b = *a;
  }
}

struct Sum {
  static constexpr Real kIdentity = 0;
  template <class T>
  static RNNCELLS_INLINE T of(T a, T b) { return a + b; }
};

struct Largest {
  static constexpr Real kIdentity = -Limits::infinity();
  template <class T>
  static RNNCELLS_INLINE T of(T a, T b) { return (a > b) | (a != a) ? a : b; }
};

// Combines a tile, or the product of two, into memory. Rows or columns with a stride of 0 there are reduced.
template <class Combine, bool Multiplies>
class Reduction {
 public:
  static void run(const Instruction& x, const Tile& tile) {
    const Reduction self(x, tile);
    x.to.column == 0 ? self.along_rows() : x.to.row == 0 ? self.along_columns() : self.in_place();
  }

 private:
  Reduction(const Instruction& x, const Tile& tile)
      : a_(x.a), b_(Multiplies ? x.b : x.a), to_(x.to), first_(a_.start()), second_(b_.start()), target_(to_.start()),
        rows_(tile.rows), columns_(tile.columns), is_fresh_(!x.adds && !(tile.moved & x.summed)) {}

  RNNCELLS_INLINE Vec term(Index row, Index vector) const {
    const Vec a = load(first_ + row * a_.row + vector * a_.column);
    return Multiplies ? a * load(second_ + row * b_.row + vector * b_.column) : a;
  }

  RNNCELLS_INLINE void emit(Real* to, Index stride, Vec x, Index count) const {
    // If Clang sees that a maximum keeps lanes of `to`, it makes a masked store, which is very slow on AMD.
    if (stride == 1 && count == kLanes) return store(to, is_fresh_ ? x : Combine::of(unfused(load(to)), x));
    for (Index i = 0; i < count; ++i, to += stride) *to = is_fresh_ ? x[i] : Combine::of(*to, x[i]);
  }

  // Combines a row's vectors into one. A long row has several chains, which hide the latency.
  template <bool IsLong>
  RNNCELLS_INLINE Vec row_total(Index row, Mask is_real) const {
    const Index last = (columns_ - 1) / kLanes;
    Vec total = is_real ? term(row, last) : splat(Combine::kIdentity);
    Index v = 0;
    if constexpr (IsLong) {
      Vec sums[] = {total, term(row, 0), term(row, 1), term(row, 2)};
      for (v = 3; v + 4 <= last; v += 4)
        RNNCELLS_UNROLL
        for (Index i = 0; i < 4; ++i) sums[i] = Combine::of(sums[i], term(row, v + i));
      total = Combine::of(Combine::of(sums[0], sums[1]), Combine::of(sums[2], sums[3]));
    }
    _Pragma("GCC unroll 1") for (; v < last; ++v) total = Combine::of(total, term(row, v));
    return total;
  }

  // Lane i has the total of row `first + i % N`, or a part of it if N is less than the lanes.
  template <Index N, class Total>
  static RNNCELLS_INLINE Vec folded(Index first, Total total) {
    if constexpr (N == 1) return total(first);
    else {
      const Vec a = folded<N / 2>(first, total), b = folded<N / 2>(first + N / 2, total);
      return Combine::of(interleave<N / 2, false>(a, b), interleave<N / 2, true>(a, b));
    }
  }

  template <class Total>
  RNNCELLS_INLINE void along_rows(Total total) const {
    auto across = [](Vec x) { return across_lanes(x, [](Vec a, Vec b) { return Combine::of(a, b); }); };
    Index row = 0;
    if (to_.row == 0) {
      Vec all = total(row);
      while (++row < rows_) all = Combine::of(all, total(row));
      return emit(target_, 0, across(all), 1);
    }
    for (; row + kLanes <= rows_; row += kLanes) emit(target_ + row * to_.row, to_.row, folded<kLanes>(row, total), kLanes);
    for (; row < rows_; ++row) emit(target_ + row * to_.row, 0, across(total(row)), 1);
  }

  RNNCELLS_INLINE void along_rows() const {
    const Mask is_real = kLaneNumbers < Integer((columns_ - 1) % kLanes + 1);
    if (columns_ == kLanes) along_rows([&](Index row) __attribute__((always_inline)) { return term(row, 0); });
    else if (columns_ == 2 * kLanes) along_rows([&](Index row) __attribute__((always_inline)) { return Combine::of(term(row, 0), term(row, 1)); });
    else if (columns_ < 8 * kLanes) along_rows([&](Index row) __attribute__((always_inline)) { return row_total<false>(row, is_real); });
    else along_rows([&](Index row) __attribute__((noinline)) { return row_total<true>(row, is_real); });
  }

  // N vectors at a time; with fewer than four, several rows too.
  template <Index N>
  RNNCELLS_INLINE void column_totals(Index vector) const {
    Vec sums[4];
    std::fill_n(sums, 4, splat(Combine::kIdentity));
    Index row = 0;
    for (; row + 4 / N <= rows_; row += 4 / N)
      RNNCELLS_UNROLL
      for (Index i = 0; i < 4; ++i) sums[i] = Combine::of(sums[i], term(row + i / N, vector + i % N));
    for (; row < rows_; ++row)
      RNNCELLS_UNROLL
      for (Index i = 0; i < N; ++i) sums[i] = Combine::of(sums[i], term(row, vector + i));
    RNNCELLS_UNROLL
    for (Index i = 3; i >= N; --i) sums[i % N] = Combine::of(sums[i % N], sums[i]);
    RNNCELLS_UNROLL
    for (Index i = 0; i < N; ++i) {
      const Index column = (vector + i) * kLanes;
      emit(target_ + column * to_.column, to_.column, sums[i], std::min(kLanes, columns_ - column));
    }
  }

  RNNCELLS_INLINE void along_columns() const {
    const Index vectors = vectors_in(columns_);
    Index v = 0;
    for (; v + 4 <= vectors; v += 4) column_totals<4>(v);
    if (v + 2 <= vectors) column_totals<2>(v), v += 2;
    if (v < vectors) column_totals<1>(v);
  }

  RNNCELLS_INLINE void in_place() const {
    for (Index row = 0; row < rows_; ++row)
      for (Index j = 0; j < columns_; j += kLanes)
        emit(target_ + row * to_.row + j * to_.column, to_.column, term(row, j / kLanes), std::min(kLanes, columns_ - j));
  }

  const Operand a_, b_, to_;
  const Real *const first_, *const second_;
  Real* const target_;
  const Index rows_, columns_;
  const bool is_fresh_;
};

}  // namespace
}  // namespace rnncells::shaped
