// The time loop. A kernel's text sets the constants that these headers use, includes this one,
// and defines a Step: see backends/cuda/source.py.
#pragma once

#include "product.cuh"

enum Ends { FULL, LENGTHS, PACKED };  // as in backends/gpu/call.py, which gives the token order

// Inputs come into L2 this many steps early, and into registers one step early.
constexpr int PREFETCH_STEPS = 6;

// Every field has 8 bytes; backends/cuda/kernel.py fills them in this order.
struct Arguments {
  Index first_team;  // of this launch
  Index team_rows;
  Index steps, batch, time_stride, row_stride;
  Index reverse;  // a bit for each direction
  unsigned* timed_out;  // on the host: see backends/gpu/timeouts.py
  const Index* bounds;
  char* workspace;  // cooperative: [team][COUNTER_BYTES + 2 * BOARD_BYTES]
  void* tensors[TENSORS];  // the buffers, then each direction's parameters
};

// Where one batch row is at each step of its direction.
class Clock {
 public:
  DEVICE Clock(const Arguments& args, int direction, Index row)
      : args(args), row(row), is_reversed(args.reverse >> direction & 1) {
    if (ENDS == LENGTHS && row < args.batch) length = read(args.bounds + row);
  }

  // Past the last step no token exists. A length is never used as an address, so a wrong one is safe.
  DEVICE Place at(Index i) const {
    const Index t = is_reversed ? args.steps - 1 - i : i;
    if (ENDS == PACKED) {
      const Index* bounds = args.bounds + (i < args.steps ? t : 0);
      const Index token = read(bounds) + row;
      return {token, token < read(bounds + 1) && i < args.steps, true};
    }
    const Index token = t * args.time_stride + row * args.row_stride;
    return {token, row < args.batch && i < args.steps, ENDS == FULL || t < length};
  }

 private:
  const Arguments& args;
  Index row, length = 0;
  bool is_reversed;
};

template <class Step>
DEVICE void run(const Arguments& args) {
  const Index index = args.first_team + block_index() / BLOCKS;
  Team team(args.workspace + index * (COUNTER_BYTES + 2 * BOARD_BYTES), args.team_rows);
  const int direction = index % DIRECTIONS;
  const Index row = team.has_row() ? index / DIRECTIONS * team.rows() + team_row() : args.batch;
  const Clock clock(args, direction, row);
  const Place in_state = {direction * args.batch + row, row < args.batch, true};

  Step step;
  step.start(args, direction, in_state);
  Place next = clock.at(0);
  typename Step::Inputs coming;
  step.fetch(coming, next);
#pragma unroll 1
  for (int i = 1; i < PREFETCH_STEPS; ++i) step.prefetch_inputs(clock.at(i));
#pragma unroll 1
  for (Index i = 0; i < args.steps; ++i) {
    const Place now = next;
    const typename Step::Inputs inputs = coming;
    const bool is_done = step.advance(team, now, inputs, [&] {  // where the step would idle
      next = clock.at(i + 1);
      step.fetch(coming, next);
      step.prefetch_inputs(clock.at(i + PREFETCH_STEPS));
    });
    if (!is_done) {  // this step's results, the later ones and the final state become NaN
      if (thread_index() == 0) tell_host(args.timed_out);
#pragma unroll 1
      for (; i < args.steps; ++i) step.spoil(clock.at(i));
      break;
    }
    team.turn_board();
  }
  step.finish(in_state);
}
