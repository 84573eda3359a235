// One thread's share of a call. A team takes some rows, and goes through time with a few at once.
//
// Rows are sorted by length. Steps are taken in chunks during which the same rows run: the phase
// `before` covers a chunk, the loop takes each of its steps, and then `after` covers it.
#pragma once

#include <list>
#include <numeric>

#include "lookup.h"
#include "map.h"
#include "product.h"

namespace rnncells::shaped {
namespace {

class Worker {
 public:
  // Allocates the team's memory, if this is its first member.
  Worker(const Call& call, Index thread, Arena& arena)
      : call_(call), program_(*call.program), part_(thread / call.members), member_{thread % call.members, call.members},
        context_{program_, member_, arena, {}, std::vector<Real*>(program_.buffers.size()), nullptr} {
    Index registers = 0;
    for (Index phase = 0; phase < kPhases; ++phase) {
      packed_[phase].resize(program_.phases[phase].size());
      for (const Kernel& kernel : program_.phases[phase]) registers = std::max(registers, Map::register_count(kernel));
    }
    context_.registers = arena.zeros(registers);
    if (member_.rank > 0) return;
    if (member_.size > 1) std::uninitialized_default_construct_n(member_.counters = arena.take<Counter>(member_.size), member_.size);
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) context_.memory.push_back(allocate(i, arena));
  }

  void run(const Worker& leader) {
    member_.counters = leader.member_.counters;
    if (this != &leader) context_.memory = leader.context_.memory;
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) {
      if (program_.buffers[i].role == Role::state) states_.push_back(i);
      const bool moves = context_.memory[i].step && program_.buffers[i].role != Role::copies;
      if (moves && is_used(kLoop, i)) moving_.emplace_back(i, (program_.is_backward ? -1 : 1) * context_.memory[i].step);
    }
    point(0, 0, 0);
    run(kOnce, 1, 1);
    member_.meet();
    const Index begin = first_row(part_), end = first_row(part_ + 1);
    const Parts passes(end - begin, call_.rows);
    passes_ = passes.count;
    for (Index i = 0; i < passes.count; ++i) run_pass(begin + passes.begin(i), passes.length(i));
  }

  void give_up() { member_.give_up(); }

  // Adds other teams' private gradients to the caller's, in a fixed order. Call it after all have run.
  void gather_gradients(const std::unique_ptr<Worker>* workers) const {
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) {
      if (program_.buffers[i].role != Role::gradient) continue;
      const Range own = nth_part(program_.buffers[i].width, part_ * member_.size + member_.rank, call_.parts * member_.size);
      for (Index part = 1; part < call_.parts && own.size(); ++part)
        add_out(static_cast<Real*>(call_.given[i].data) + own.begin,
                static_cast<Real*>(workers[part * member_.size]->context_.memory[i].data) + own.begin, own.size());
    }
  }

 private:
  struct Bound {
    Index steps, rows;
    std::vector<std::unique_ptr<Task>> tasks;
  };

  Index length(Index row) const { return call_.lengths ? call_.lengths[row] : call_.steps; }

  // The teams get about equal numbers of steps.
  Index first_row(Index part) const {
    if (!call_.lengths || part == call_.parts) return call_.batch * part / call_.parts;
    const Index wanted = std::accumulate(call_.lengths, call_.lengths + call_.batch, Index{0}) * part / call_.parts;
    Index row = 0;
    for (Index taken = 0; taken < wanted; ++row) taken += length(row);
    return row;
  }

  bool is_used(Phase phase, Index buffer) const {
    for (const Kernel& kernel : program_.phases[phase])
      if (std::count(kernel.buffers.begin(), kernel.buffers.end(), buffer)) return true;
    return false;
  }

  Memory allocate(Index i, Arena& arena) const {
    const auto [role, width, source] = program_.buffers[i];
    if (role == Role::once || (role == Role::gradient && part_ > 0)) return {arena.zeros(width + kLanes), 0, 0, 1};
    if (program_.buffers[i].is_given()) return call_.given[i];
    if (role == Role::upcoming) {
      Memory history = context_.memory[i - 1];
      return history.data = static_cast<Real*>(history.data) + history.step, history;
    }
    const bool in_lanes = program_.rows_in_lanes;
    const Index rows = in_lanes ? vectors_in(call_.rows) * kLanes : call_.rows;
    const Index steps = role == Role::chunk ? call_.chunk_steps : role == Role::history ? kReplayedSteps : 1;
    // Rows of a large power of two would all fall in the same cache sets.
    const Index stride = !in_lanes && width % (16 * kLine) == 0 ? width + kLine : width, size = steps * rows * stride + kLanes;
    const Index step = role == Role::chunk || role == Role::history ? rows * stride : 0;
    return {in_lanes ? arena.zeros(size) : arena.take<Real>(size), step, in_lanes ? 1 : stride, in_lanes ? rows : 1};
  }

  // Points the buffers at a step and a row of the pass. `first` is the first step of the chunk.
  void point(Index step, Index first, Index row) {
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) {
      const Memory& memory = context_.memory[i];
      const Role role = program_.buffers[i].role;
      const Index t = role == Role::copies ? step / kReplayedSteps : role == Role::chunk ? step - first : role >= Role::history ? step % kReplayedSteps : step;
      context_.current[i] = static_cast<Real*>(memory.data) + t * memory.step + (row + (role < Role::once ? pass_ : 0)) * memory.row;
    }
    if (is_swapped_) swap_states();
  }

  void swap_states() {
    for (Index i : states_) std::swap(context_.current[i], context_.current[i + 1]);
  }

  // The tasks of a phase. The last few sizes are kept, since a call's chunks and passes repeat them.
  const Bound& bound(Phase phase, Index steps, Index rows) {
    std::list<Bound>& kept = bound_[phase];
    for (const Bound& found : kept)
      if (found.steps == steps && found.rows == rows) return found;
    if (kept.size() == 4) kept.pop_back();
    Bound& made = kept.emplace_front(Bound{steps, rows, {}});
    const Index runs = phase == kOnce ? 1 : passes_ * ceil_div(call_.steps, steps);
    for (const Kernel& kernel : program_.phases[phase]) {
      Loops loops(kernel, context_, phase, steps, rows);
      Packed& packed = packed_[phase][made.tasks.size()];
      if (kernel.kind == Kind::map) made.tasks.push_back(std::make_unique<Map>(kernel, std::move(loops), context_));
      else if (kernel.kind == Kind::contract) made.tasks.push_back(std::make_unique<Product>(kernel, std::move(loops), context_, packed, runs));
      else if (kernel.kind == Kind::count) made.tasks.push_back(std::make_unique<Count>(std::move(loops), context_));
      else made.tasks.push_back(std::make_unique<Lookup>(kernel, std::move(loops), context_));
    }
    return made;
  }

  RNNCELLS_INLINE void run(const Bound& phase) {
    if (member_.size == 1) {
      for (const std::unique_ptr<Task>& task : phase.tasks) task->run();
      return;
    }
    for (const std::unique_ptr<Task>& task : phase.tasks) {
      if (!(task->is_solo && was_solo_)) member_.meet();
      was_solo_ = task->is_solo;
      if (!task->is_idle) task->run();
    }
  }

  void run(Phase phase, Index steps, Index rows) {
    if (rows > 0 && !program_.phases[phase].empty()) run(bound(phase, steps, rows));
  }

  // Reads the initial states of these rows of the pass, or writes their final ones.
  void move_states(Phase phase, Range rows) {
    if (rows.size() <= 0) return;
    point(0, 0, rows.begin);
    run(phase, 1, rows.size());
  }

  // How many of the pass's rows have this step.
  Index running(Index step, Index rows) const {
    while (rows > 0 && length(pass_ + rows - 1) <= step) --rows;
    return rows;
  }

  void run_pass(Index first, Index rows) {
    pass_ = first;
    const Range empty{running(0, rows), rows};
    move_states(kStart, empty), move_states(kFinish, empty);
    program_.is_backward ? run_backward(rows) : run_forward(empty.begin);
  }

  void run_forward(Index rows) {
    const bool keeps = !program_.phases[kKeep].empty();
    move_states(kStart, {0, rows});
    for (Index step = 0; rows > 0;) {
      Index end = std::min(step + call_.chunk_steps, length(pass_ + rows - 1));
      if (keeps) end = std::min(end, (step / kReplayedSteps + 1) * kReplayedSteps);
      if (keeps && step % kReplayedSteps == 0) point(step, step, 0), run(kKeep, 1, rows);
      const Index left = run_chunk({step, end}, rows) ? running(step = end, rows) : 0;
      move_states(kFinish, {left, rows});
      rows = left;
    }
  }

  void run_backward(Index all) {
    const bool replays = !program_.phases[kRestore].empty();
    Index rows = 0;
    for (Index end = length(pass_); end > 0;) {
      const Index now = running(end - 1, all), block = (end - 1) / kReplayedSteps * kReplayedSteps;
      if (replays && (rows == 0 || end % kReplayedSteps == 0)) replay({block, end}, all);
      move_states(kStart, {rows, now});
      rows = now;
      const Index step = std::max({end - call_.chunk_steps, rows < all ? length(pass_ + rows) : 0, replays ? block : 0});
      run_chunk({step, end}, rows);
      end = step;
    }
    move_states(kFinish, {0, rows});
  }

  // Fills the history with the large states at the start of each of these steps.
  void replay(Range steps, Index all) {
    point(steps.begin, steps.begin, 0);
    run(kRestore, 1, running(steps.begin, all));
    for (Index step = steps.begin; step + 1 < steps.end; ++step) point(step, step, 0), run(kReplay, 1, running(step + 1, all));
  }

  // Every member reads the flags that the step has written, so all stop together.
  bool has_ended(Index rows) {
    member_.meet();
    const Index buffer = states_[0];
    const Memory& memory = context_.memory[buffer];
    for (Index row = 0; row < rows; ++row)
      for (Index i = 0; i < program_.buffers[buffer].width; ++i)
        if (context_.current[buffer][row * memory.row + i * memory.column] == 0) return false;
    return true;
  }

  // False if the rows have ended early.
  bool run_chunk(Range steps, Index rows) {
    point(steps.begin, steps.begin, 0);
    run(kBefore, steps.size(), rows);
    if (program_.is_backward) point(steps.end - 1, steps.begin, 0);
    const Bound& loop = bound(kLoop, 1, rows);
    Real** const current = context_.current.data();
    Index taken = 0;
    bool goes_on = true;
    for (; goes_on && taken < steps.size(); ++taken) {
      run(loop);
      swap_states();
      for (const auto& [buffer, stride] : moving_) current[buffer] += stride;
      goes_on = !(program_.ends_early && has_ended(rows));
    }
    is_swapped_ ^= taken % 2;
    point(steps.begin, steps.begin, 0);
    run(kAfter, taken, rows);
    return goes_on;
  }

  const Call& call_;
  const Program& program_;
  const Index part_;
  Member member_;
  Context context_;
  std::vector<Packed> packed_[kPhases];
  std::list<Bound> bound_[kPhases];
  std::vector<Index> states_;                    // the buffers that trade places after a step
  std::vector<std::pair<Index, Index>> moving_;  // those that the loop walks along, and by how much
  Index pass_ = 0, passes_ = 1;         // the first row of the pass; and how many there are
  bool is_swapped_ = false, was_solo_ = true;
};

}  // namespace
}  // namespace rnncells::shaped
