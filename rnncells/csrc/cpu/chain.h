// Runs a map stage's instructions. A block of up to 8 vectors goes through all of them in registers, so
// that dispatch is paid once for the block, and a value that only the next instruction reads is never stored.
#pragma once

#include "format.h"
#include "functions.h"

namespace rnncells {
namespace {

constexpr Index kBlockVectors = 8;

// Long formulas that few cells use have one copy, which works in memory.
constexpr bool is_rare(Op op) {
  for (Op rare : {Op::fmod_, Op::floor_, Op::expm1_, Op::log_, Op::log1p_, Op::pow_, Op::sin_, Op::cos_, Op::atan_, Op::erf_, Op::exp_})
    if (op == rare) return true;
  return false;
}

template <Op>
struct Formula;
#define X(name, arity, expression)                                                                              \
  template <>                                                                                                   \
  struct Formula<Op::name##_> {                                                                                 \
    static constexpr int kArity = arity;                                                                        \
    static RNNCELLS_INLINE Vec of(Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) { return expression; } \
  };
RNNCELLS_ELEMENTWISE(X)
#undef X

template <Op Operation>
__attribute__((noinline)) void apply_in_memory(Real* to, const Real* a, const Real* b, Index size) {
  for (Index j = 0; j < size; j += kLanes) store(to + j, Formula<Operation>::of(load(a + j), load(b + j), Vec{}));
}

// Replaces `values`, which are operand number `Place`, by the results.
template <Op Operation, int Place, int N>
RNNCELLS_INLINE void apply(Vec (&values)[N], const Instruction& x, const Rows* tiles, Index offset) {
  constexpr int kArity = Formula<Operation>::kArity;
  if constexpr (Place >= kArity) {
    __builtin_unreachable();
  } else if constexpr (is_rare(Operation)) {
    alignas(kVectorBytes) Real own[N * kLanes];
    const Real* other = kArity > 1 ? tiles[x.others[0]].data + offset : own;
    RNNCELLS_UNROLL
    for (int i = 0; i < N; ++i) store(own + i * kLanes, values[i]);
    apply_in_memory<Operation>(own, Place ? other : own, Place ? own : other, N * kLanes);
    RNNCELLS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = load(own + i * kLanes);
  } else {
    const Real* first = kArity > 1 ? tiles[x.others[0]].data + offset : nullptr;
    const Real* second = kArity > 2 ? tiles[x.others[1]].data + offset : nullptr;
    RNNCELLS_UNROLL
    for (int i = 0; i < N; ++i) {
      const Vec own = values[i], a = kArity > 1 ? load(first + i * kLanes) : own, b = kArity > 2 ? load(second + i * kLanes) : own;
      values[i] = Formula<Operation>::of(Place == 0 ? own : a, Place == 0 ? a : Place == 1 ? own : b, Place == 2 ? own : b);
    }
  }
}

// Runs blocks of N vectors from `offset` on, while they fit in `size` numbers rounded up to a vector.
template <int N>
__attribute__((noinline)) Index run_blocks(const Stage& stage, const Rows* tiles, Index offset, Index size) {
  const Instruction *begin = stage.instructions.data(), *end = begin + stage.instructions.size();
  for (; offset + (N - 1) * kLanes < size; offset += N * kLanes) {
    Vec values[N] = {};
    for (const Instruction* x = begin; x < end; ++x) {
      if (x->start != kNone) {
        const Real* from = tiles[x->start].data + offset;
        RNNCELLS_UNROLL
        for (int i = 0; i < N; ++i) values[i] = load(from + i * kLanes);
      }
      switch (x->code) {
#define X(name, ...)                                                                             \
  case 3 * Index(Op::name##_): apply<Op::name##_, 0>(values, *x, tiles, offset); break;     \
  case 3 * Index(Op::name##_) + 1: apply<Op::name##_, 1>(values, *x, tiles, offset); break; \
  case 3 * Index(Op::name##_) + 2: apply<Op::name##_, 2>(values, *x, tiles, offset); break;
        RNNCELLS_ELEMENTWISE(X)
#undef X
        case 3 * Index(Op::total_): {  // lanes past the end would add to the sums of other rows
          Real* sums = tiles[x->others[0]].data + offset;
          const Mask is_real = kLaneNumbers < Integer(size - offset - (N - 1) * kLanes);
          RNNCELLS_UNROLL
          for (int i = 0; i < N; ++i)
            store(sums + i * kLanes, load(sums + i * kLanes) + (i < N - 1 ? values[i] : (Vec)((Mask)values[i] & is_real)));
          break;
        }
        default: __builtin_unreachable();
      }
      if (x->target != kNone) {
        Real* to = tiles[x->target].data + offset;
        RNNCELLS_UNROLL
        for (int i = 0; i < N; ++i) store(to + i * kLanes, values[i]);
      }
    }
  }
  return offset;
}

// `tiles` says where each buffer's `size` numbers start. The rest of the last vector is overwritten too.
template <int N = kBlockVectors>
RNNCELLS_INLINE void run_chain(const Stage& stage, const Rows* tiles, Index size, Index offset = 0) {
  if (offset + (N - 1) * kLanes < size) offset = run_blocks<N>(stage, tiles, offset, size);
  if constexpr (N > 1) run_chain<N / 2>(stage, tiles, size, offset);
}

}  // namespace
}  // namespace rnncells
