// A shaped program, as backends/cpu/shaped.py writes it, and the arguments of one call.
// compiler/planning/kernels.py explains the roles, the phases and the kernels.
#pragma once

#include "../program.h"

namespace rnncells::shaped {

constexpr Index kReplayedSteps = 16;  // as in compiler/ir/program.py

enum class Role : Index { sequence, boundary, tape, copies, param, gradient, fixed, once, step, chunk, state, history, upcoming };
enum Phase { kOnce, kStart, kKeep, kRestore, kReplay, kBefore, kLoop, kAfter, kFinish, kPhases };
enum class Kind : Index { map, contract, gather, deposit, count };
enum class Action : Index { compute, constant, read, set, sum, largest, add_to };

struct Buffer {
  Role role;
  Index width, source;
  bool is_given() const { return role < Role::once; }
};

// A "sum" or an "add to" with two arguments takes their product.
struct Line {
  Action action;
  Op op;  // of compute
  Index args[3], place;
  double value;
};

struct Axis {
  Index size;
  bool divisible;
  std::vector<Index> strides;  // by place
};

struct Kernel {
  Kind kind;
  bool adds;
  std::vector<Index> buffers, offsets;  // by place
  std::vector<Axis> axes;
  std::vector<Line> lines;
};

struct Program {
  Index arrays, params;
  bool is_backward;
  bool ends_early;     // a pass stops once its rows' first state has no zero
  bool rows_in_lanes;  // in the engine's own buffers, the rows of one number are adjacent
  std::vector<Buffer> buffers;
  std::vector<Kernel> phases[kPhases];
};

// Strides count elements.
struct Memory {
  void* data;
  Index step, row, column;
};

struct Call {
  const Program* program;
  const Memory* given;   // by buffer
  const Index* lengths;  // longest first; null if every row has every step
  Index steps, batch, threads;
  Index parts, members;    // teams, which take different rows; and threads in each
  Index rows, chunk_steps;  // that go through the loop together; that `before` and `after` cover
  double cycles;            // that the busiest thread takes, roughly
};

// Each is engine.cpp, compiled for one type. It may throw std::bad_alloc.
void run_float(const Call&);
void run_double(const Call&);

}  // namespace rnncells::shaped
