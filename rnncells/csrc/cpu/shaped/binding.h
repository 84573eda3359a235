// Reads a shaped program from its words, and checks a call's tensors against it.
#pragma once

#include "../tables.h"
#include "../tensors.h"
#include "program.h"

namespace rnncells::shaped {
namespace {

constexpr char kCapsule[] = "rnncells.shaped_program";

class Reader : public Words<Reader> {
 public:
  using Words::Words;
  using Words::read;

  void read(Program& x) {
    each(x.arrays, x.params, x.is_backward, x.ends_early, x.rows_in_lanes, x.buffers);
    for (std::vector<Kernel>& phase : x.phases) {
      read(phase);
      for (const Kernel& kernel : phase) check(x, kernel);
    }
    finish();
  }
  void read(Axis& x) { each(x.size, x.divisible, x.strides); }
  void read(Kernel& x) { each(x.kind, x.adds, x.buffers, x.offsets, x.axes, x.lines); }

 private:
  static void check(const Program& program, const Kernel& kernel) {
    for (std::size_t place = 0; place < kernel.buffers.size(); ++place) {
      Index low = kernel.offsets.at(place), high = low;
      for (const Axis& axis : kernel.axes) (axis.strides.at(place) < 0 ? low : high) += (axis.size - 1) * axis.strides[place];
      expect(low >= 0 && high < program.buffers.at(kernel.buffers[place]).width);
    }
  }
};

// The caller's tensors. Sequences and states may have any strides.
class Arguments {
 public:
  std::vector<Memory> given;
  Type type = kNone;

  // False if they do not fit. With `reverse`, the sequences are taken from their ends.
  bool read(const Call& call, const std::vector<View>& arrays, const std::vector<View>& params, bool batch_first, bool reverse) {
    const Program& program = *call.program;
    if (Index(arrays.size()) != program.arrays || Index(params.size()) != program.params) return false;
    for (const Buffer& buffer : program.buffers) {
      Memory& memory = given.emplace_back();
      if (!buffer.is_given()) continue;
      const View& x = (buffer.role < Role::param ? arrays : params).at(buffer.source);
      if (x.axes == 0 && buffer.role <= Role::boundary) {
        memory = {&zero_, 0, 0, 0};
        continue;
      }
      if (x.axes == 0 || (type = type == kNone ? x.type : type) != x.type) return false;
      if (!(buffer.role <= Role::boundary ? read_strided(call, buffer, x, batch_first, reverse, memory) : read_dense(call, buffer, x, memory))) return false;
    }
    return type == kFloat || type == kDouble;
  }

 private:
  static bool read_strided(const Call& call, const Buffer& buffer, const View& x, bool batch_first, bool reverse, Memory& memory) {
    const bool is_sequence = buffer.role == Role::sequence;
    const int time = is_sequence && batch_first;
    if (x.axes != 3 || x.shape[time] != (is_sequence ? call.steps : 1) || x.shape[1 - time] != call.batch) return false;
    memory = {x.data, is_sequence ? x.strides[time] : 0, x.strides[1 - time], x.strides[2]};
    if (reverse) memory.data = x.data + (call.steps - 1) * memory.step * x.item_bytes(), memory.step *= -1;
    if (is_sequence) x.ask_for_huge_pages();
    return x.columns() == buffer.width;
  }

  static bool read_dense(const Call& call, const Buffer& buffer, const View& x, Memory& memory) {
    Index count = 1;
    for (int i = x.axes - 1; i >= 0; count *= x.shape[i--])
      if (x.shape[i] > 1 && x.strides[i] != count) return false;
    const Index rows = call.batch * buffer.width;
    if (buffer.role >= Role::param) {
      memory = {x.data, 0, buffer.role == Role::fixed ? buffer.width : 0, 1};
      return count == (buffer.role == Role::fixed ? rows : buffer.width);
    }
    // The tape starts the array, and the copies end it.
    const Index size = rows * (buffer.role == Role::tape ? call.steps : (call.steps + kReplayedSteps - 1) / kReplayedSteps);
    memory = {x.data + (buffer.role == Role::tape ? 0 : count - size) * x.item_bytes(), rows, buffer.width, 1};
    return size <= count;
  }

  double zero_ = 0;
};

}  // namespace
}  // namespace rnncells::shaped
