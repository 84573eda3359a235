// A lowered program, as backends/cpu/lower.py writes it, and the arguments of one call.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace rnncells {

using Index = std::int64_t;
constexpr Index kNone = -1;

// The elementwise rows of compiler/ir/operations.py, and mul_add: name, arity, and the result from
// vectors a, b and c. backends/cpu/lower.py lists the rows that need no instruction.
#define RNNCELLS_ELEMENTWISE(X)                      \
  X(copy, 1, a)                                      \
  X(add, 2, a + b)                                   \
  X(sub, 2, a - b)                                   \
  X(mul, 2, a * b)                                   \
  X(mul_add, 3, unfused(a * b) + c)                  \
  X(div, 2, a / b)                                   \
  X(fmod, 2, fmod(a, b))                             \
  X(neg, 1, -a)                                      \
  X(abs, 1, magnitude(a))                            \
  X(maximum, 2, (a > b) | (a != a) ? a : b)          \
  X(minimum, 2, (a < b) | (a != a) ? a : b)          \
  X(lt, 2, truth(a < b))                             \
  X(le, 2, truth(a <= b))                            \
  X(eq, 2, truth(a == b))                            \
  X(where, 3, is_nonzero(a) ? b : c)                 \
  X(floor, 1, RNNCELLS_LANES(std::floor(a[i])))      \
  X(sqrt, 1, RNNCELLS_LANES(std::sqrt(a[i])))        \
  X(exp, 1, exp(a))                                  \
  X(expm1, 1, expm1(a))                              \
  X(log, 1, log(a))                                  \
  X(log1p, 1, log1p(a))                              \
  X(pow, 2, pow(a, b))                               \
  X(sin, 1, sin(a))                                  \
  X(cos, 1, cos(a))                                  \
  X(atan, 1, atan(a))                                \
  X(erf, 1, erf(a))                                  \
  X(sigmoid, 1, sigmoid(a))                          \
  X(tanh, 1, tanh(a))                                \
  X(sigmoid_grad, 2, a * ((1 - b) * b))              \
  X(tanh_grad, 2, a * (1 - b * b))

// The other rows that a map stage takes. `total` is an Instruction, and the rest are Moves.
#define RNNCELLS_MOVES(X) X(const) X(vector) X(load) X(spread) X(store) X(total)

enum class Op : Index {
#define X(name, ...) name##_,
  RNNCELLS_ELEMENTWISE(X) RNNCELLS_MOVES(X)
#undef X
};

enum class ArrayKind : Index { input, output, saved, initial, final };
enum class Lifetime : Index { tile, once, step, chunk, state, next, total };  // explained in lower.py
enum class StageKind : Index { map, dot, sum, outer };

struct Array {
  ArrayKind kind;
  Index width;
  bool is_state() const { return kind == ArrayKind::initial || kind == ArrayKind::final; }
};
struct Param { Index axes, rows, columns; };
struct Role { bool is_weight, is_vector, is_gradient; };
struct Buffer { Lifetime lifetime; Index width, is_shared; };  // shared: some stage reads all its columns
struct Block { Index array, column, row, transposed; };
struct Carry { Index buffer, initial, final, column; };  // a piece of the state, and its arrays
struct Total { Index buffer; Block block; };             // a sum over rows, and where it is added

// Fills a buffer's tile, or stores it.
struct Move {
  Op op;
  Index buffer, source;  // the source is a spread's width-1 buffer
  Index may_alias;       // the buffer may be the tensor's own memory
  Block block;           // for vector, load and store
  double value;          // for const
};

// Replaces the running value, which stays in registers from one instruction to the next, by an operation's result.
struct Instruction {
  Index code;       // 3 * the operation + which of its operands the running value is
  Index start;      // a buffer that the running value is read from first, or kNone
  Index others[2];  // the buffers of the other operands; for `total`, the one that it adds to
  Index target;     // a buffer that takes the result too, or kNone
};

// dot:   target = source (if any) + the sum of the stage's factors[i] times blocks[i]
// sum:   target = the sums of source's rows, or of their squares
// outer: blocks[0] += source' * the stage's factors[0]
struct Result {
  Index target, source;
  std::vector<Block> blocks;
  bool squares;
};

struct Stage {
  StageKind kind;
  Index width;
  bool meets;  // threads that split the columns need a barrier before it
  std::vector<Index> buffers;  // a map stage's: all that it uses but the sources of spreads
  std::vector<Move> fills;
  std::vector<Instruction> instructions;
  std::vector<Move> stores;
  std::vector<Index> factors;
  std::vector<Result> results;
  bool only_loads;

  Index operations() const { return fills.size() + instructions.size() + stores.size(); }
};

struct Section {
  bool reads_states;  // some stage reads all columns of a state
  std::vector<Stage> stages;
};

struct Program {
  std::vector<Array> arrays;
  std::vector<Param> params;
  std::vector<Buffer> buffers;
  std::vector<Carry> carries;
  std::vector<Total> totals;
  Section once, before, loop, after;
  bool flushes;  // denormal numbers count as zero
  std::vector<Program> for_many_rows, for_tiny_steps;  // none or one each: the same work in other sections
  std::vector<Role> roles;  // per parameter
  double work;              // per token, roughly, in multiply-adds
  Index widest_state;       // of the carries
  Index weights;            // how many numbers the products' parameters have
  bool needs_no_barrier;  // a step's products read only its inputs and its old state, and it sums no row
  bool takes_halves;  // in the float format: it saves nothing, and has no transposed block and no gradient
  bool takes_int8;  // no product has a source, two factors or a transposed block
  void* bfloat16_test = nullptr;  // a Python function: whether the user allows bfloat16 products of float32

  Index count(ArrayKind kind) const {
    Index sum = 0;
    for (const Array& array : arrays) sum += array.kind == kind;
    return sum;
  }
  Index depth(const Stage& stage) const {
    Index sum = 0;
    for (Index factor : stage.factors) sum += buffers[factor].width;
    return sum;
  }
};

enum class Storage { plain, bfloat16, float16 };  // plain: the format's Real, or int8 weights

// A tensor whose columns are adjacent. Strides count elements.
struct Tensor {
  void* data;
  Index step;       // from one time step, or one packed token, to the next
  Index row;        // from one batch row, or one row of a parameter, to the next
  Index direction;  // from the first direction's part to the second's
  Storage storage = Storage::plain;
  // Saved values with no padding lie piece by piece, each as [tokens, its width], so that a tile is one run of
  // memory. Then this is the number of tokens, and `step` and `row` count tokens. Otherwise it is 0.
  Index tokens = 0;
};

struct Call {
  const Program* program;
  const Tensor* arrays;
  const Tensor* params;  // [directions, program->params.size()]
  Index steps, batch, tokens, directions, threads;
  Index levels;  // how many calls run back to back, this one included
  Index number;  // counts the calling thread's entries into the engine
  bool reverse[2];
  // All four are null if every row has every step.
  const Index* order;    // [batch] the rows, longest first
  const Index* lengths;  // [batch] in that order
  const Index* starts;   // [steps] each step's first token; null unless packed
  const Index* places;   // [batch, steps] each row's real steps, then its skipped ones; null without a mask
};

// Each is engine.cpp, compiled for one format. It runs an array of calls, one after another, and may
// throw std::bad_alloc.
void run_float(const Call*, Index);
void run_double(const Call*, Index);
void run_int8(const Call*, Index);      // float, with int8 for the weights of all products
void run_vnni(const Call*, Index);      // the same, with AVX-512's int8 dot product
void run_sdot(const Call*, Index);      // the same, with Arm's
void run_bfloat16(const Call*, Index);  // AVX-512 and Arm only; the gradients of parameters are float

// How `run_float` would divide these calls, whose tensors it does not read: for each wavefront or
// lone level, its levels, and each level's directions, parts and members. See team.h.
using Divisions = std::vector<std::array<Index, 4>>;
Divisions divisions_in_run_float(const Call*, Index);

#define RNNCELLS_PASTE(a, b) a##b
#define RNNCELLS_JOIN(a, b) RNNCELLS_PASTE(a, b)

}  // namespace rnncells
