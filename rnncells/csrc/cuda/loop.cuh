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

// Where one batch row is at each step of its direction. A call has fewer than 2^31 tokens.
class Clock {
 public:
  // A step. With packing, its tokens are from `start` to `stop`; they are read a step before
  // they are used, since using them at once would stall until the load arrives.
  struct Moment {
    unsigned t, start, stop;
  };

  DEVICE Clock(const Arguments& args, int direction, unsigned row)
      : bounds(args.bounds), row(row), last(args.steps - 1), exists(row < args.batch) {
    is_reversed = args.reverse >> direction & 1;
    first = exists ? row * args.row_stride : 0;
    stride = exists ? args.time_stride : 0;
    // A length is never used as an address, so a wrong one is safe.
    if (ENDS == LENGTHS && exists) length = max(Index(0), min(read(bounds + row), args.steps));
  }

  // Past the last step, it gives the last again.
  DEVICE Moment moment(unsigned i) const {
    const unsigned t = is_reversed ? last - min(i, last) : min(i, last);
    if (ENDS != PACKED) return {t, 0, 0};
    const unsigned* low_words = reinterpret_cast<const unsigned*>(bounds + t);
    return {t, read(low_words), read(low_words + 2)};
  }

  DEVICE Place at(Moment x) const {
    if (ENDS != PACKED) return {first + x.t * stride, exists, ENDS == FULL || x.t < length};
    const bool is_inside = row < x.stop - x.start;
    return {is_inside ? x.start + row : 0, is_inside, is_inside};
  }

 private:
  const Index* bounds;
  unsigned row, last, first, stride, length = 0;
  bool exists, is_reversed;
};

// What a step stores: padding gets zeros.
DEVICE Pair unless_padding(Place at, Pair x) { return select(ENDS != LENGTHS || at.valid, x, 0); }

template <class Step>
DEVICE void run(const Arguments& args) {
  const unsigned index = args.first_team + block_index() / BLOCKS, steps = args.steps;
  Team team(args.workspace + Index(index) * (COUNTER_BYTES + 2 * BOARD_BYTES), args.team_rows);
  const int direction = index % DIRECTIONS;
  const unsigned row = team.has_rows() ? index / DIRECTIONS * team.rows() + team_row() : args.batch;
  const Clock clock(args, direction, row);
  const bool exists = row < args.batch;
  const Place in_state = {exists ? unsigned(direction * args.batch + row) : 0, exists, true};

  Step step;
  step.start(args, direction, in_state);
  Place before = {0, false, false}, next = clock.at(clock.moment(0));
  Clock::Moment soon = clock.moment(1), later = clock.moment(PREFETCH_STEPS);
  typename Step::Inputs coming;
  step.fetch(coming, next);
#pragma unroll 1
  for (int i = 1; i < PREFETCH_STEPS; ++i) step.prefetch_inputs(clock.at(clock.moment(i)));
  unsigned i = 0;
#pragma unroll 1
  for (; i < steps; ++i) {
    const Place now = next;
    const typename Step::Inputs inputs = coming;
    next = clock.at(soon);
    if (SINGLE_BLOCK) step.fetch(coming, next);  // its step is hardly longer than a load from L2
    const bool is_done = step.advance(team, now, inputs, [&] {  // called once, where it would idle
      if (team.has_rows()) {
        step.store_late_results(before);
        step.prefetch_inputs(clock.at(later));
      }
      before = now, soon = clock.moment(i + 2), later = clock.moment(i + 1 + PREFETCH_STEPS);
      // Inside the branch, these loads would be waited for at its end.
      if (!SINGLE_BLOCK) step.fetch(coming, next);
    });
    if (!is_done) break;
    team.turn_board();
  }
  step.store_late_results(before);
  if (i < steps && thread_index() == 0) tell_host(args.timed_out);
#pragma unroll 1
  for (; i < steps; ++i) step.spoil(clock.at(clock.moment(i)));  // NaN, also in the final state
  step.finish(in_state);
  team.leave();
}
