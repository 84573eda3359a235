// Interprets map and sum stages. Each instruction runs over a tile that stays in L1, so the
// cost of dispatching it is spread over many elements.
#pragma once

#include "functions.h"
#include "team.h"

namespace rnncells {
namespace {

constexpr Index kTileVectors = 32, kTile = kTileVectors * kLanes;

// Rows per tile. Narrow rows that are not split among threads are stored end to end, and run as one long row.
inline Index tile_rows(Index width, const Member& member) {
  return member.size == 1 && vectors_in(width) < kTileVectors / 2 ? kTileVectors / vectors_in(width) : 1;
}

inline Index row_stride(Index width, const Member& member) {
  return tile_rows(width, member) > 1 ? vectors_in(width) * kLanes : padded_stride(width);
}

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

  template <class T = Stored>
  T* at(const Block& block, Token token, Index column) const {
    const Tensor& array = arrays[block.array];
    return static_cast<T*>(array.data) + token.step * array.step + token.row * array.row + block.column + column;
  }
};

// Where a tile starts in a buffer. A negative stride marks a buffer that holds only the current tile.
RNNCELLS_INLINE Real* locate(Rows buffer, Index row, Index column) {
  return buffer.stride < 0 ? buffer.data : buffer.at(row, column);
}

// Several independent vectors go through the function together, which hides its latency.
template <class Function>
RNNCELLS_INLINE void apply(Real* to, const Real* a, const Real* b, const Real* c, Index size, Function function) {
  constexpr Index kTogether = kRegisters / 8;
  Index j = 0;
  for (; j + kTogether * kLanes <= size; j += kTogether * kLanes) {
    Vec results[kTogether];
    RNNCELLS_UNROLL
    for (Index i = 0, k = j; i < kTogether; ++i, k += kLanes) results[i] = function(load(a + k), load(b + k), load(c + k));
    RNNCELLS_UNROLL
    for (Index i = 0; i < kTogether; ++i) store(to + j + i * kLanes, results[i]);
  }
  for (; j < size; j += kLanes) store(to + j, function(load(a + j), load(b + j), load(c + j)));
}

// Runs the instructions on `count` columns from `column` on, of `rows` rows from `row` on.
inline void run_instructions(const Stage& stage, const Frame& frame, Index row, Index rows, Index column, Index count) {
  const Index padded = vectors_in(count) * kLanes, size = rows * padded;
  for (const Instruction& instruction : stage.instructions) {
    auto operand = [&](Index buffer) __attribute__((always_inline)) { return locate(frame.buffers[buffer], row, column); };
    auto with_spread = [&](Index narrow, Index wide, auto function) __attribute__((always_inline)) {
      Real* to = operand(instruction.target);
      const Real* from = operand(wide);
      const Rows values = frame.buffers[narrow];
      for (Index r = 0; r < rows; ++r, to += padded, from += padded) {
        const Vec value = splat(*values.at(row + r));
        for (Index j = 0; j < padded; j += kLanes) store(to + j, function(load(from + j), value));
      }
    };
    switch (instruction.op) {
#define X(name, arity, expression)                                                         \
  case Op::name##_: {                                                                      \
    Real* to = operand(instruction.target);                                                \
    const Real* first = operand(instruction.operands[0]);                                  \
    const Real* second = arity > 1 ? operand(instruction.operands[1]) : first;             \
    const Real* third = arity > 2 ? operand(instruction.operands[2]) : first;              \
    apply(to, first, second, third, size, [](Vec a, Vec b, Vec c) __attribute__((always_inline)) { return expression; }); \
    break;                                                                                 \
  }
      RNNCELLS_ELEMENTWISE(X)
#undef X
      case Op::const_:
        std::fill_n(operand(instruction.target), size, Real(instruction.value));
        break;
      case Op::vector_:
        with_corner<Stored>(frame.params, instruction.block,
                            [&](auto from) { copy_in(operand(instruction.target), from.data + column, count); });
        break;
      case Op::spread_:
        with_spread(instruction.operands[0], instruction.target, [](Vec, Vec b) { return b; });
        break;
      case Op::sub_spread_:
        with_spread(instruction.operands[1], instruction.operands[0], [](Vec a, Vec b) { return a - b; });
        break;
      case Op::mul_spread_:
        with_spread(instruction.operands[1], instruction.operands[0], [](Vec a, Vec b) { return a * b; });
        break;
      case Op::load_:
      case Op::store_: {
        const bool is_load = instruction.op == Op::load_;
        Real* tile = operand(is_load ? instruction.target : instruction.operands[0]);
        const Tensor& array = frame.arrays[instruction.block.array];
        const Index ahead = frame.lookahead * array.step;
        with_type<Stored>(array, [&](auto item) __attribute__((always_inline)) {
          for (Index r = 0; r < rows; ++r, tile += padded) {
            auto* outside = frame.at<decltype(item)>(instruction.block, frame.tokens[row + r], column);
            if (ahead)
              for (Index j = 0; j < count; j += kLineBytes / sizeof item) __builtin_prefetch(outside + ahead + j, 0, 2);
            is_load ? copy_in(tile, outside, count) : copy_out(outside, tile, count);
          }
        });
        break;
      }
    }
  }
}

inline void run_map(const Stage& stage, const Frame& frame, Index rows, Range columns, Index tile_rows) {
  for (Index row = 0; row < rows; row += tile_rows)
    for (Index column = columns.begin; column < columns.end; column += kTile)
      run_instructions(stage, frame, row, std::min(tile_rows, rows - row), column, std::min(kTile, columns.end - column));
}

template <class Term>
RNNCELLS_INLINE void sum_rows(Rows target, Rows source, Index rows, Index width, Term term) {
  const Index whole = (width - 1) / kLanes * kLanes;
  for (Index row = 0; row < rows; ++row) {
    const Real* from = source.at(row);
    Vec sum = term(load(from + whole, width - whole));
    for (Index j = 0; j < whole; j += kLanes) sum += term(load(from + j));
    store(target.at(row), across_lanes(sum, [](Vec a, Vec b) { return a + b; }));
  }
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
