// One thread's share of a call: its directions, its batch rows, its columns.
//
// Rows are sorted by length, so the rows still running at a step come first, and padding is
// never visited. Steps are taken in chunks: the `before` section runs on a chunk's tokens, then
// the loop on each of its steps, then `after`.
#pragma once

#include "map.h"
#include "outer.h"
#include "product.h"

namespace rnncells {
namespace {

// What a team's members share. Its first member allocates it.
struct Team {
  Counter* counters;
  Real** gradients;  // this team's sums for each parameter; null if it adds to the caller's tensors
};

class Worker {
 public:
  Relay relay;

  // Allocates all of this thread's memory, so that nothing can throw while others wait for it.
  Worker(const Call& call, const Costs& costs, const Division& division, Index thread, Arena& arena)
      : call_(call), program_(*call.program), division_(division) {
    member_ = {thread % division.members, division.members};
    is_apart_ = division.members > 1 && !division.exchanges(call);
    part_ = thread / division.members % division.parts;
    direction_ = thread / division.members / division.parts;
    choose_rows(costs, arena);
    layout_ = {division.members == 1, packs_ && call.steps > 1 && pass_rows_ > 1};
    buffers_ = arena.take<Rows>(program_.buffers.size());
    tiles_ = arena.take<Rows>(program_.buffers.size());
    homes_ = arena.take<Rows>(program_.buffers.size());
    arrays_ = arena.take<Tensor>(program_.arrays.size());
    params_ = arena.take<Tensor>(program_.params.size());
    tokens_ = arena.take<Token>(chunk_rows_);
    counts_ = arena.take<Index>(chunk_rows_);
    allocate_buffers(arena);
    const Index bytes = kVectorBytes / division.members;
    const bool streamed = (costs.loop_weights + costs.other_weights) * bytes > machine.cache_bytes / 2;
    before_ = prepare(program_.before, chunk_rows_, streamed, arena);
    loop_ = prepare(program_.loop, pass_rows_, costs.loop_weights * bytes > machine.cache_bytes / 2, arena);
    after_ = prepare(program_.after, chunk_rows_, streamed, arena);
  }

  // `leader` is this team's first member, or this one if they exchange nothing.
  void run(const Worker& leader) {
    if (this != &leader) team_ = leader.team_;
    member_.counters = team_.counters;
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) {
      if (this != &leader && is_shared(i)) homes_[i] = leader.homes_[i];
      buffers_[i] = homes_[i];
    }
    for (Index d = direction_; d < call_.directions; d += division_.directions) {
      bind(d);
      for (Index pass = 0; pass < passes_.count; ++pass)
        run_pass({rows_.data + passes_.begin(pass), passes_.length(pass)}, call_.reverse[d]);
      flush_totals();
    }
  }

  // Adds other teams' private gradients to the caller's, in a fixed order. Call it after all have run.
  void gather_gradients(const Worker* const* workers) const {
    const Index count = program_.params.size(), threads = division_.parts * division_.members;
    for (Index d = direction_; d < call_.directions; d += division_.directions)
      for (Index i = 0; i < count; ++i) {
        if (!program_.roles[i].is_gradient) continue;
        const Param& param = program_.params[i];
        const Rows to = corner<Real>(call_.params + d * count, {i, 0, 0, false});
        const Range rows = nth_part(param.rows, part_ * division_.members + member_.rank, threads);
        for (Index part = 1; part < division_.parts; ++part) {
          const Real* from = workers[direction_ * threads + part * division_.members]->team_.gradients[d * count + i];
          for (Index row = rows.begin; row < rows.end; ++row) add_out(to.at(row), from + row * param.columns, param.columns);
        }
      }
  }

 private:
  struct Row { Index index, length; };

  struct Task {
    const Stage* stage;
    Tiling tiling;
    Product* product;
    Outer* outer;
  };

  bool is_shared(Index buffer) const {
    return program_.buffers[buffer].is_shared && program_.buffers[buffer].lifetime != Lifetime::once;
  }

  // In a team, one member may start a step while another still reads the last, so a value has two places.
  bool alternates(Index buffer) const {
    return member_.size > 1 && program_.buffers[buffer].lifetime == Lifetime::step && is_shared(buffer);
  }

  // Deals the sorted rows to the teams in turn, which evens their work. Rows go through time in groups
  // called passes: small enough that a step's values stay in L1, or large enough to repay fetching big weights.
  void choose_rows(const Costs& costs, Arena& arena) {
    const Range own = nth_part(call_.batch, part_, division_.parts);
    rows_ = {arena.take<Row>(ceil_div(call_.batch, division_.parts)), 0};
    if (call_.order)
      for (Index i = part_; i < call_.batch; i += division_.parts) rows_[rows_.size++] = {call_.order[i], call_.lengths[i]};
    else
      for (Index i = own.begin; i < own.end; ++i) rows_[rows_.size++] = {i, call_.steps};
    const Index bytes = (costs.loop_weights + costs.other_weights) * kVectorBytes / division_.members;
    const Index target = bytes < machine.cache_bytes / 16 ? 32 : bytes < machine.cache_bytes ? 96 : costs.gradients ? 256 : 128;
    // Measured: the tokens from which packing the weights pays. It takes more if they are not in cache.
    packs_ = call_.steps * rows_.size > (bytes < machine.cache_bytes / 2 ? 12 : bytes < 4 * machine.cache_bytes ? 24 : 56);
    passes_ = Parts(rows_.size, target);
    pass_rows_ = passes_.length(0);
    chunk_rows_ = std::min(std::max(target, costs.gradients ? Index{128} : 0), std::min(call_.steps, division_.chunk_steps) * pass_rows_);
  }

  // A buffer that no other member reads is private, and holds only this member's columns. If members
  // shared a row, each core's prefetcher would keep stealing its neighbour's cache lines.
  void allocate_buffers(Arena& arena) {
    const bool leads = member_.rank == 0 || is_apart_;
    if (leads && division_.exchanges(call_)) {
      team_.counters = arena.take<Counter>(member_.size);
      std::uninitialized_default_construct_n(team_.counters, member_.size);
    }
    if (leads && part_ > 0) allocate_gradients(arena);
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) {
      const auto [lifetime, width, _] = program_.buffers[i];
      if (lifetime == Lifetime::tile) homes_[i] = {arena.take<Real>(kTile + kLanes), -1};
      if (lifetime == Lifetime::tile || (is_shared(i) && !leads)) continue;
      const Range own = is_shared(i) || lifetime == Lifetime::once ? Range{0, width} : member_.columns(width);
      const bool is_repeated = lifetime == Lifetime::once || lifetime == Lifetime::total;
      const Index rows = is_repeated ? repeats(width) : lifetime == Lifetime::chunk ? chunk_rows_ : pass_rows_ * (1 + alternates(i));
      const Index stride = layout_.stride(own.size()), size = rows * stride;
      // Stale numbers past the last dense row would go through the instructions, and denormal ones are slow.
      Real* memory = layout_.is_dense(width) ? arena.zeros(size + kLanes) : lifetime == Lifetime::total ? arena.zeros(size) : arena.take<Real>(size);
      homes_[i] = {memory - own.begin, is_repeated ? 0 : stride};
    }
    for (auto [list, lifetime] : {std::pair{&chunked_, Lifetime::chunk}, {&alternating_, Lifetime::step}}) {
      *list = {arena.take<Index>(program_.buffers.size()), 0};
      for (Index i = 0; i < Index(program_.buffers.size()); ++i)
        if (program_.buffers[i].lifetime == lifetime && (lifetime == Lifetime::chunk || alternates(i))) (*list)[list->size++] = i;
    }
  }

  // The rows of a `once` or `total` buffer: one tile's worth, so that a map stage can treat it as any other.
  Index repeats(Index width) const { return std::min(layout_.tile_rows(width), chunk_rows_); }

  void allocate_gradients(Arena& arena) {
    const Index count = program_.params.size();
    team_.gradients = arena.take<Real*>(call_.directions * count);
    for (Index d = direction_; d < call_.directions; d += division_.directions)
      for (Index i = 0; i < count; ++i)
        if (program_.roles[i].is_gradient)
          team_.gradients[d * count + i] = arena.zeros(program_.params[i].rows * program_.params[i].columns);
  }

  Span<Task> prepare(const Section& section, Index rows, bool streamed, Arena& arena) const {
    Span<Task> tasks{arena.take<Task>(section.stages.size()), 0};
    for (const Stage& stage : section.stages) {
      Task& task = tasks[tasks.size++] = {&stage, {}, nullptr, nullptr};
      const Range columns = is_apart_ && stage.only_loads ? Range{0, stage.width} : member_.columns(stage.width);
      task.tiling = {columns, layout_.tile_rows(stage.width), layout_.stride(stage.width)};
      const bool packs = packs_ && !(call_.steps == 1 && Product::can_stream(stage));
      if (stage.kind == StageKind::dot)
        task.product = new (arena.take<Product>(1)) Product(program_, stage, buffers_, {columns, rows, packs, streamed, layout_.is_dense(stage.width)}, arena);
      if (stage.kind == StageKind::outer) task.outer = new (arena.take<Outer>(1)) Outer(program_, stage, rows, arena);
    }
    return tasks;
  }

  void bind(Index direction) {
    for (Index i = 0; i < Index(program_.arrays.size()); ++i) {
      arrays_[i] = call_.arrays[i];
      const Index bytes = arrays_[i].storage == Storage::plain ? sizeof(Real) : 2;
      arrays_[i].data = static_cast<char*>(arrays_[i].data) + direction * arrays_[i].direction * bytes;
    }
    const Index count = program_.params.size();
    for (Index i = 0; i < count; ++i) {
      params_[i] = call_.params[direction * count + i];
      if (team_.gradients && program_.roles[i].is_gradient)
        params_[i] = {team_.gradients[direction * count + i], 0, program_.params[i].columns, 0};
    }
    for (const Span<Task>& tasks : {after_, loop_, before_})
      for (const Task& task : tasks)
        if (task.product) task.product->bind(params_);
    run_once();
  }

  // Every member runs the `once` section for itself, and copies the results to each row of a tile.
  void run_once() {
    for (const Stage& stage : program_.once.stages) run_map(stage, frame(0, 0), 1, {{0, stage.width}, 1, 0});
    for (Index i = 0; i < Index(program_.buffers.size()); ++i) {
      const auto [lifetime, width, _] = program_.buffers[i];
      if (lifetime != Lifetime::once) continue;
      const Index stride = layout_.stride(width);
      for (Index row = 1, rows = repeats(width); row < rows; ++row) std::copy_n(buffers_[i].data, stride, buffers_[i].data + row * stride);
    }
  }

  Frame frame(Index first_token, Index lookahead) const {
    return {buffers_, arrays_, params_, tokens_ + first_token, lookahead, !call_.order, tiles_};
  }

  Token token(Index step, const Row& row) const {
    if (call_.places) return {call_.places[row.index * call_.steps + step], row.index};
    return {call_.starts ? call_.starts[step] : step, row.index};
  }

  void run_pass(Span<Row> rows, bool reverse) {
    const Index steps = rows[0].length;
    Index next = 0, counted = 0, active = 0;
    while (next < steps) {
      Index taken = 0, tokens = 0;
      for (; next < steps; ++next) {
        const Index step = reverse ? steps - 1 - next : next;
        while (counted < rows.size && rows[counted].length > step) ++counted;
        while (rows[counted - 1].length <= step) --counted;
        if (tokens + counted > chunk_rows_) break;
        counts_[taken++] = counted;
        for (Index i = 0; i < counted; ++i) tokens_[tokens++] = token(step, rows[i]);
      }
      relay.await(next);
      run_chunk(rows, {counts_, taken}, tokens, reverse, active);
      if (rows.end() == rows_.end()) relay.publish(next);
    }
    move_states(rows, {0, active}, false);
    member_.meet();
    for (Index i = 0; i < rows.size; ++i) finish_row(rows, i);
  }

  // `counts` has the number of rows at each step; `active` is that number at the last step taken.
  void run_chunk(Span<Row> rows, Span<Index> counts, Index tokens, bool reverse, Index& active) {
    const Index lookahead = call_.starts || call_.steps == 1 ? 0 : reverse ? -1 : 1;
    run_tasks(before_, frame(0, lookahead * counts.size), tokens, kNone);
    if (before_.size) member_.meet();
    Index first = 0;
    for (const Index count : counts) {
      move_states(rows, {count, active}, false);
      move_states(rows, {active, count}, true);
      active = count;
      if (program_.loop.reads_states) member_.meet();
      run_tasks(loop_, frame(first, lookahead * (count < 4 ? 4 : 1)), count, steps_taken_++);
      advance(first += count);
    }
    member_.meet();
    advance(0, false);
    run_tasks(after_, frame(0, lookahead * counts.size), tokens, kNone);
    if (after_.size) member_.meet();
    if ((unflushed_ += tokens) > 2048) flush_totals();
  }

  // Points the buffers at the step that starts at this token of the chunk.
  void advance(Index first_token, bool stepped = true) {
    for (const Index i : chunked_) buffers_[i].data = homes_[i].at(first_token);
    if (!stepped) return;
    for (const Carry& carry : program_.carries) std::swap(buffers_[carry.buffer].data, buffers_[carry.buffer + 1].data);
    odd_step_ = !odd_step_;
    for (const Index i : alternating_) buffers_[i].data = homes_[i].at(odd_step_ ? pass_rows_ : 0);
  }

  // Alternate the read direction each step, so that recent weights stay cached. Unpacked weights also
  // alternate from call to call, which helps streaming; their order changes no bit of the result.
  void run_tasks(Span<Task> tasks, const Frame& frame, Index rows, Index step) {
    for (const Task& task : tasks) {
      if (task.stage->meets) member_.meet();
      if (task.outer) task.outer->run(member_, buffers_, rows, params_);
      else if (task.tiling.columns.size() == 0) continue;
      else if (task.stage->kind == StageKind::map) run_map(*task.stage, frame, rows, task.tiling);
      else if (task.stage->kind == StageKind::sum) run_sums(program_, *task.stage, buffers_, rows);
      else task.product->run(rows, step != kNone && (step + (task.product->is_packed() ? 0 : call_.number)) % 2);
    }
  }

  // Reads the initial state of rows that are `starting`, or else writes the final state of ended ones.
  void move_states(Span<Row> rows, Range which, bool starting) {
    if (which.size() <= 0) return;
    for (const Carry& carry : program_.carries) {
      const Index width = program_.buffers[carry.buffer].width;
      const Range columns = is_apart_ && starting && is_shared(carry.buffer) ? Range{0, width} : member_.columns(width);
      const Block block{starting ? carry.initial : carry.final, carry.column, 0, false};
      for (Index i = which.begin; i < which.end && columns.size(); ++i) {
        Real* inside = buffers_[carry.buffer].at(i, columns.begin);
        with_type<Stored>(arrays_[block.array], [&](auto item) __attribute__((always_inline)) {
          auto* outside = frame(0, 0).at<decltype(item)>(block, {0, rows[i].index}, columns.begin);
          starting ? copy_in(inside, outside, columns.size()) : copy_out(outside, inside, columns.size());
        });
      }
    }
  }

  // Zeroes the row's padding in the outputs. A row of length 0 keeps its initial state.
  void finish_row(Span<Row> rows, Index i) {
    if (rows[i].length == 0) move_states(rows, {i, i + 1}, true), move_states(rows, {i, i + 1}, false);
    if (call_.starts || rows[i].length == call_.steps) return;
    for (Index a = 0; a < Index(program_.arrays.size()); ++a) {
      if (program_.arrays[a].kind != ArrayKind::output) continue;
      const Range columns = member_.columns(program_.arrays[a].width);
      with_type<Stored>(arrays_[a], [&](auto zero) {
        for (Index step = rows[i].length; step < call_.steps; ++step)
          std::fill_n(frame(0, 0).at<decltype(zero)>({a, 0, 0, false}, token(step, rows[i]), columns.begin), columns.size(), zero);
      });
    }
  }

  // Adds the running totals to the gradients and clears them. Done now and then, it bounds the rounding error.
  void flush_totals() {
    if (program_.totals.empty() || !std::exchange(unflushed_, 0)) return;
    for (const bool adding : {true, false})
      for (const Total& total : program_.totals) {
        const Index width = program_.buffers[total.buffer].width;
        const Range own = member_.columns(width);
        for (Index row = 0; row < repeats(width) && own.size(); ++row) {
          Real* sums = buffers_[total.buffer].data + row * layout_.stride(width) + own.begin;
          if (adding) add_out(corner<Real>(params_, total.block).data + own.begin, sums, own.size());
          else std::fill_n(sums, own.size(), Real{0});
        }
        if (adding) member_.meet();  // the next total may cover the same memory, divided otherwise
      }
  }

  const Call& call_;
  const Program& program_;
  const Division& division_;
  Member member_;
  Layout layout_;
  Team team_{};
  Index part_, direction_;
  Span<Row> rows_;
  Parts passes_;  // of rows_
  Index pass_rows_, chunk_rows_;
  Span<Task> before_, loop_, after_;
  Rows *homes_, *buffers_;    // where each buffer starts, and where it stands for this step
  Span<Index> chunked_, alternating_;  // the buffers that move from step to step, beside the states
  Rows* tiles_;
  Tensor *arrays_, *params_;  // of the current direction
  Token* tokens_;             // [chunk_rows_]
  Index* counts_;             // [chunk_rows_]
  Index unflushed_ = 0, steps_taken_ = 0;
  bool odd_step_ = false, packs_;
  bool is_apart_;  // one of several members that need no barrier, since each loads all the operands
};

}  // namespace
}  // namespace rnncells
