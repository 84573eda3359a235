// Runs map and sum stages. A map stage goes tile by tile, so that its values stay in L1: it fills the
// tile's buffers from tensors, runs the instructions, and stores the results.
#pragma once

#include "chain.h"
#include "layout.h"
#include "team.h"

namespace rnncells {
namespace {

struct Token {
  Index step, row;
};

// What a stage reads and writes.
struct Frame {
  const Rows* buffers;
  const Tensor* arrays;  // of this direction
  const Tensor* params;  // of this direction
  const Token* tokens;   // one for each row of the buffers
  Index lookahead;       // how many steps ahead to prefetch; negative in reverse
  bool is_in_order;      // the tokens of a step are neighbouring batch rows
  Rows* tiles;           // where the current tile starts in each buffer

  template <class T = Stored>
  T* at(const Block& block, Token token, Index column) const {
    const Tensor& array = arrays[block.array];
    return static_cast<T*>(array.data) + token.step * array.step + token.row * array.row + block.column + column;
  }
};

// `count` columns from `column` on, of `rows` rows from `row` on. Its rows are `stride` apart in every buffer.
class MapTile {
 public:
  const Frame& frame;
  Index row, rows, column, count, stride;

  RNNCELLS_INLINE void run(const Stage& stage) const {
    for (const Index i : stage.buffers) {  // a negative stride marks a buffer that holds only the current tile
      const Rows buffer = frame.buffers[i];
      frame.tiles[i].data = buffer.stride < 0 ? buffer.data : buffer.at(row, column);
    }
    for (const Move& x : stage.fills) fill(x, stage.width);
    for (const Move& x : stage.stores)
      if (x.may_alias) alias(x, locate(x, stage.width));
    if (!stage.instructions.empty()) run_chain(stage, frame.tiles, size());
    for (const Move& x : stage.stores) transfer<false>(x, locate(x, stage.width));
  }

 private:
  // Where the tile's columns lie in a tensor, in elements.
  struct Outside {
    const Tensor& array;
    Index first, step, row;
    bool is_one_run;  // the tile is one run of numbers, there as in the buffers
    Index of(Token token) const { return first + token.step * step + token.row * row; }
  };

  Index size() const { return (rows - 1) * stride + count; }

  RNNCELLS_INLINE Outside locate(const Move& x, Index width) const {
    const Tensor& array = frame.arrays[x.block.array];
    const Index scale = array.tokens ? width : 1;
    Outside found{array, x.block.column * std::max<Index>(array.tokens, 1) + column, array.step * scale, array.row * scale, rows == 1};
    if (rows > 1 && frame.is_in_order && found.row == count && stride == count)
      found.is_one_run = found.of(frame.tokens[row + rows - 1]) - found.of(frame.tokens[row]) == (rows - 1) * count;
    return found;
  }

  RNNCELLS_INLINE void fill(const Move& x, Index width) const {
    Real* to = frame.tiles[x.buffer].data;
    if (x.op == Op::load_) {
      const Outside outside = locate(x, width);
      if (x.may_alias) alias(x, outside);
      transfer<true>(x, outside);
    } else if (x.op == Op::spread_) {
      const Rows values = frame.buffers[x.source];
      for (Index r = 0; r < rows; ++r) repeat(to + r * stride, *values.at(row + r));
    } else if (x.op == Op::const_) {
      for (Index r = 0; r < rows; ++r) repeat(to + r * stride, x.value);
    } else {
      with_corner<Stored>(frame.params, x.block, [&](auto from) { copy_in(to, from.data + column, count); });
    }
  }

  RNNCELLS_INLINE void repeat(Real* to, Real value) const {
    for (Index j = 0, end = count; j < end; j += kLanes) store(to + j, splat(value));
  }

  // Lets the instructions read or write the tensor itself, if the tile is whole vectors of it.
  RNNCELLS_INLINE void alias(const Move& x, const Outside& outside) const {
    if (outside.array.storage == Storage::plain && outside.is_one_run && size() % kLanes == 0)
      frame.tiles[x.buffer].data = static_cast<Real*>(outside.array.data) + outside.of(frame.tokens[row]);
  }

  // Copies between the tensor and the buffer, unless they are the same memory, and prefetches a later step.
  template <bool Loads>
  RNNCELLS_INLINE void transfer(const Move& x, const Outside& outside) const {
    const Index runs = outside.is_one_run ? 1 : rows, length = outside.is_one_run ? size() : count;
    const Index apart = stride, ahead = frame.lookahead * outside.step;
    const Token* tokens = frame.tokens + row;
    Real* inside = frame.tiles[x.buffer].data;
    with_type<Stored>(outside.array, [&](auto item) __attribute__((always_inline)) {
      auto* data = static_cast<decltype(item)*>(outside.array.data);
      for (Index r = 0; r < runs; ++r, inside += apart) {
        auto* at = data + outside.of(tokens[r]);
        if (ahead)
          for (Index j = 0; j < length; j += kLineBytes / sizeof item) __builtin_prefetch(at + ahead + j, 0, 2);
        if (static_cast<void*>(at) != inside) Loads ? copy_in(inside, at, length) : copy_out(at, inside, length);
      }
    });
  }
};

// How a map stage is cut into tiles.
struct Tiling {
  Range columns;
  Index rows, stride;
};

constexpr Index kWidest = 32 * kLanes;  // columns of a tile

inline void run_tiles(const Stage& stage, const Frame& frame, Index rows, const Tiling& tiling) {
  for (Index row = 0; row < rows; row += tiling.rows)
    for (Index column = tiling.columns.begin; column < tiling.columns.end; column += kWidest)
      MapTile{frame, row, std::min(tiling.rows, rows - row), column, std::min(kWidest, tiling.columns.end - column), tiling.stride}.run(stage);
}

// A lone tile with nothing to move starts where the buffers do. That shortcut counts in a tiny step.
RNNCELLS_INLINE void run_map(const Stage& stage, const Frame& frame, Index rows, const Tiling& tiling) {
  const bool is_lone = rows <= tiling.rows && tiling.columns.begin == 0 && tiling.columns.end <= kWidest;
  if (is_lone && stage.fills.empty() && stage.stores.empty()) run_chain(stage, frame.buffers, (rows - 1) * tiling.stride + tiling.columns.end);
  else run_tiles(stage, frame, rows, tiling);
}

// Sums N rows at a time, which hides the latency of each sum and leaves its order alone.
template <int N = 4, class Term>
RNNCELLS_INLINE void sum_rows(Rows target, Rows source, Index rows, Index width, Term term, Index row = 0) {
  const Index whole = (width - 1) / kLanes * kLanes;
  for (; row + N <= rows; row += N) {
    Vec sums[N];
    RNNCELLS_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = term(load(source.at(row + i, whole), width - whole));
    for (Index j = 0; j < whole; j += kLanes)
      RNNCELLS_UNROLL
      for (int i = 0; i < N; ++i) sums[i] += term(load(source.at(row + i, j)));
    RNNCELLS_UNROLL
    for (int i = 0; i < N; ++i) store(target.at(row + i), across_lanes(sums[i], [](Vec a, Vec b) { return a + b; }));
  }
  if constexpr (N > 1) sum_rows<1>(target, source, rows, width, term, row);
}

inline void run_sums(const Program& program, const Stage& stage, const Rows* buffers, Index rows) {
  for (const Result& result : stage.results) {
    const Rows target = buffers[result.target], source = buffers[result.source];
    const Index width = program.buffers[result.source].width;
    if (result.squares) sum_rows(target, source, rows, width, [](Vec x) { return x * x; });
    else sum_rows(target, source, rows, width, [](Vec x) { return x; });
  }
}

}  // namespace
}  // namespace rnncells
