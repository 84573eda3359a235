// Reads a Program from the words that backends/cpu/lower.py writes.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "program.h"

namespace rnncells {
namespace {

// Plain structs are read as they lie, and a list as its length and its items. `Self` reads the rest.
template <class Self>
class Words {
 public:
  Words(const char* words, Index bytes) : next_(words), end_(words + bytes) {}

  template <class T>
  void read(T& plain) {
    expect(Index(sizeof plain) <= end_ - next_);
    std::memcpy(&plain, next_, sizeof plain);
    next_ += sizeof plain;
  }
  template <class T>
  void read(std::vector<T>& items) {
    const Index count = word();
    expect(0 <= count && count <= end_ - next_);
    items.resize(count);
    for (T& item : items) each(item);
  }
  void read(bool& flag) { flag = word(); }

 protected:
  template <class... T>
  void each(T&... fields) { (static_cast<Self*>(this)->read(fields), ...); }

  void finish() const { expect(next_ == end_); }

  static void expect(bool holds) {
    if (!holds) throw std::runtime_error("the CPU engine was built from other sources; install rnncells again");
  }

 private:
  Index word() {
    Index value;
    read(value);
    return value;
  }

  const char *next_, *end_;
};

class Reader : public Words<Reader> {
 public:
  using Words::read;
  using Words::Words;

  void read(Program& x) {
    expect(has_form());
    read_form(x);
    for (std::vector<Program>* other : {&x.for_many_rows, &x.for_tiny_steps})
      if (has_form()) read_form(other->emplace_back());
    finish();
  }
  void read(Result& x) { each(x.target, x.source, x.blocks, x.squares); }
  void read(Stage& x) {
    each(x.kind, x.width, x.meets, x.buffers, x.fills, x.instructions, x.stores, x.factors, x.results);
    x.only_loads = x.kind == StageKind::map && x.instructions.empty() && x.stores.empty();
    for (const Move& fill : x.fills) x.only_loads &= fill.op == Op::load_;
  }
  void read(Section& x) { each(x.reads_states, x.stages); }

 private:
  bool has_form() {
    bool found;
    read(found);
    return found;
  }

  void read_form(Program& x) {
    each(x.arrays, x.params, x.buffers, x.carries, x.totals, x.once, x.before, x.loop, x.after, x.flushes);
    classify(x);
    x.needs_no_barrier = needs_no_barrier(x);
  }

  static void classify(Program& program) {
    program.roles.resize(program.params.size());
    program.takes_int8 = true;
    program.takes_halves = program.totals.empty() && !program.count(ArrayKind::saved);
    for (const Carry& carry : program.carries) program.widest_state = std::max(program.widest_state, program.buffers.at(carry.buffer).width);
    for (const Total& total : program.totals) program.roles.at(total.block.array).is_gradient = true;
    for (const Section* section : {&program.before, &program.loop, &program.after})
      for (const Stage& stage : section->stages)
        for (const Result& result : stage.results)
          for (const Block& block : result.blocks) {
            Role& role = program.roles.at(block.array);
            (stage.kind == StageKind::dot ? role.is_weight : role.is_gradient) = true;
            program.takes_halves &= stage.kind == StageKind::dot && !block.transposed;
            program.takes_int8 &= result.source == kNone && result.blocks.size() == 1 && !block.transposed;
          }
    for (const Section* section : {&program.before, &program.loop, &program.after})
      for (const Stage& stage : section->stages)
        program.work += (stage.width + 16.0) * (stage.results.size() * program.depth(stage) + 4.0 * stage.operations());
    for (Index i = 0; i < Index(program.params.size()); ++i)
      if (program.roles[i].is_weight) program.weights += program.params[i].rows * program.params[i].columns;
    for (const Stage& stage : program.once.stages)
      for (const Move& x : stage.fills)
        if (x.op == Op::vector_) program.roles.at(x.block.array).is_vector = true;
  }

  static bool needs_no_barrier(const Program& program) {
    std::vector<bool> is_given(program.buffers.size());
    for (const Carry& carry : program.carries) is_given.at(carry.buffer) = true;
    bool found = program.before.stages.empty() && program.after.stages.empty() && program.totals.empty();
    for (const Stage& stage : program.loop.stages) {
      found &= stage.kind == StageKind::map || stage.kind == StageKind::dot;
      for (Index factor : stage.factors) found &= is_given.at(factor);
      for (const Move& x : stage.fills) {
        found &= x.op != Op::spread_;
        if (stage.only_loads) found &= is_given.at(x.buffer) = program.buffers.at(x.buffer).is_shared;
      }
    }
    return found;
  }
};

}  // namespace
}  // namespace rnncells
