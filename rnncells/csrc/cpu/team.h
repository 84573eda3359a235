// How a call is divided among threads.
//
// Threads form teams. Teams take different directions or batch rows and never wait for each
// other. The members of a team take different columns of every value, so each keeps only its share
// of the weights in cache, and they meet at a barrier before reading each other's columns.
#pragma once

#include <limits>

#include "format.h"
#include "waiting.h"

namespace rnncells {
namespace {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Cuts `total` into `count` nearly equal parts, and gives part `index`.
inline Range nth_part(Index total, Index index, Index count) {
  return {total * index / count, total * (index + 1) / count};
}

struct alignas(2 * kLineBytes) Counter {
  std::atomic<Index> value{0};
  Signal signal;
};

struct Member {
  Index rank = 0, size = 1;
  Counter* counters = nullptr;  // [size]; null if the members exchange nothing
  Index meetings = 0;           // barriers passed so far

  // This member's columns. They start on a cache line, so that no two members write to one.
  Range columns(Index width) const {
    if (size == 1) return {0, width};
    const Range lines = nth_part(ceil_div(width, kLine), rank, size);
    return {std::min(lines.begin * kLine, width), std::min(lines.end * kLine, width)};
  }

  // The team's barrier.
  void meet() {
    if (!counters) return;
    counters[rank].value.store(++meetings, std::memory_order_release);
    Index other = 0;
    counters[0].signal.await([&] {
      while (other < size && counters[other].value.load(std::memory_order_acquire) >= meetings) ++other;
      return other == size;
    });
    counters[0].signal.notify();
  }

  // Lets the other members pass every barrier, once this one cannot go on.
  void give_up() {
    if (!counters) return;
    counters[rank].value = std::numeric_limits<Index>::max();
    counters[0].signal.notify();
  }
};

// In a wavefront, tells a level how many steps the one below has written, in all of its team's rows.
class Relay {
 public:
  void follow(Relay& below) { below_ = &below.written_; }

  void await(Index steps) {
    if (below_) below_->signal.await([&] { return below_->value.load(std::memory_order_acquire) >= steps; });
  }

  void publish(Index steps) {
    written_.value.store(steps, std::memory_order_release);
    if (is_followed) written_.signal.notify();
  }

  void finish() { publish(std::numeric_limits<Index>::max()); }

  bool is_followed = false;

 private:
  Counter* below_ = nullptr;
  Counter written_;
};

// What one direction of a program costs, in vectors.
struct Costs {
  Index loop_weights = 0, other_weights = 0;  // multiplied per row, in and outside the loop
  Index gradients = 0;                        // the part of other_weights that is weight gradients
  Index elementwise = 0;                      // operations per row
  Index meetings = 0;                         // barriers per step
  Index exchanged = 0;                        // cache lines per row that all members read
  Index dispatch = 0;                         // cycles per step that do not depend on rows and columns
  Index widest = 1;                           // columns

  explicit Costs(const Program& program) : meetings(program.loop.reads_states) {
    for (const Section* section : {&program.before, &program.loop, &program.after})
      for (const Stage& stage : section->stages) {
        const bool in_loop = section == &program.loop;
        const Index vectors = vectors_in(stage.width);
        meetings += in_loop && stage.meets;
        dispatch += in_loop * (60 + 12 * stage.operations());
        elementwise += vectors * stage.operations();
        widest = std::max(widest, stage.kind == StageKind::map ? 1 : stage.width);
        if (stage.kind == StageKind::dot)
          (in_loop ? loop_weights : other_weights) += vectors * stage.results.size() * words_in(program.depth(stage));
        if (stage.kind == StageKind::outer)
          for (const Result& result : stage.results) gradients += vectors * words_in(program.buffers[result.source].width);
      }
    other_weights += gradients;
    for (const Buffer& buffer : program.buffers)
      if (buffer.is_shared && buffer.lifetime != Lifetime::next) exchanged += ceil_div(buffer.width, kLine);
  }
};

constexpr double kStartCycles = 8000;  // to wake other threads and wait for them, once for all levels
constexpr double kThreadCycles = 300;  // for each thread, at each level
constexpr Index kPrivateBytes = 256 << 20;  // the most that teams' copies of the gradients take, if there are more than two teams

inline double start_cycles(const Call& call, Index threads) {
  return threads > 1 ? kStartCycles / call.levels + kThreadCycles * threads : 0;
}

struct Division {
  Index members = 1;     // per team
  Index directions = 1;  // that run side by side
  Index parts = 1;       // of the batch, per direction
  Index chunk_steps = std::numeric_limits<Index>::max();  // at most

  Index threads() const { return members * directions * parts; }

  // Whether members read each other's columns. In a lone step they may each load the operands instead.
  bool exchanges(const Call& call) const { return members > 1 && !(call.steps == 1 && call.program->needs_no_barrier); }

  // A rough count of cycles, with constants measured on Zen 5. Only the order of the counts matters.
  double cycles(const Call& call, const Costs& costs) const { return work(call, costs) + start_cycles(call, threads()); }

  // Those of the busiest thread, once it has started.
  double work(const Call& call, const Costs& costs) const {
    const Index lines = ceil_div(costs.widest, kLine);
    const double fraction = double(ceil_div(lines, members)) / lines;
    const double rows = double(call.tokens) / (call.steps * call.batch) * ceil_div(call.batch, parts);
    const double weights = costs.loop_weights * fraction, all = weights + costs.other_weights * fraction;
    // Between lone steps, the caller's own code takes a part of the cache.
    const double room = machine.cache_bytes * (call.steps == 1 ? 0.75 : 1);
    const double fetch = (weights * kVectorBytes > room ? 3.0 : kGroup > 2 ? 1.8 : 1.2) * kVectorBytes / kLineBytes;
    const double products = std::max(rows * 0.5, fetch) * weights + 0.25 * fetch * weights;
    // Priced for cores that share no cache: the slower case, and the common one on servers.
    const double exchange = exchanges(call) ? (1900 + 50 * members) * costs.meetings + 22 * rows * costs.exchanged : 0;
    const double step = products + rows * fraction * (0.5 * costs.other_weights + 2.5 * costs.elementwise) + costs.dispatch + exchange;
    const double setup = (call.tokens > 1 ? 5 * all : 0) + (parts > 1 ? 4.0 * costs.gradients : 0);
    return call.directions / directions * (call.steps * step + setup);
  }
};

// The cheapest division among at most `threads` threads.
inline Division divide(const Call& call, const Costs& costs, Index threads) {
  Division best;
  if (threads == 1) return best;
  double least = best.cycles(call, costs);
  threads = std::min<double>(threads, (least - kStartCycles / call.levels) / kThreadCycles);  // more take longer to start than the work does
  const Index most_parts = std::min(call.batch, std::max<Index>(2, kPrivateBytes / std::max<Index>(1, call.directions * costs.gradients * kGroup * kVectorBytes)));
  for (Index directions = 1; directions <= std::min(call.directions, threads); ++directions)
    for (Index members = 1; members * directions <= threads && members <= ceil_div(costs.widest, kLine); ++members)
      for (Index parts = std::min(most_parts, threads / (members * directions)); parts > 0; parts /= 2) {
        const Division division{members, directions, parts};
        const double cycles = division.cycles(call, costs);
        if (cycles < least) least = cycles, best = division;
      }
  return best;
}

}  // namespace
}  // namespace rnncells
