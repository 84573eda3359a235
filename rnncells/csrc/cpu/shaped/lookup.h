// Runs the kernels whose addresses come from data, and the one that counts.
#pragma once

#include "loops.h"

namespace rnncells::shaped {
namespace {

// A gather, or a deposit. The graph checks the indices; here they are only kept inside the table.
class Lookup final : public Task {
 public:
  Lookup(const Kernel& kernel, Loops loops, Context& context) : gathers_(kernel.kind == Kind::gather) {
    picked_ = loops.take(0);
    is_idle = !loops.share(context.member, loops.count() / 2, [](const Axis&) { return 1; });
    is_solo = loops.is_solo;
    run_ = loops.take(Index(loops.axes.size()) - 1);
    odometer_.set(loops, loops.axes);
  }

  void run() override {
    const Index size = run_.size, to_step = run_.strides[0], from_step = run_.strides[1], index_step = run_.strides[2];
    const bool is_in_line = to_step == 1 && from_step == 1 && index_step == 0;
    odometer_.start();
    do {
      for (Index i = 0; i < (is_in_line ? 1 : size); ++i) {
        const Real index = odometer_.at[2][i * index_step];
        const Index pick = index >= 0 && index < Real(picked_.size) ? std::min(Index(index), picked_.size - 1) : 0;
        Real* __restrict to = odometer_.at[0] + i * to_step + pick * picked_.strides[0];
        const Real* __restrict from = odometer_.at[1] + i * from_step + pick * picked_.strides[1];
        if (!is_in_line) *to = gathers_ ? *from : *to + *from;
        else if (gathers_) std::copy_n(from, size, to);
        else for (Index j = 0; j < size; ++j) to[j] += from[j];
      }
    } while (odometer_.advance());
  }

 private:
  bool gathers_;
  Axis picked_, run_;
  Odometer odometer_;
};

class Count final : public Task {
 public:
  Count(Loops loops, Context& context) : loops_(std::move(loops)) { is_idle = context.member.rank > 0; }

  void run() override {
    for (Index i = 0; i < Index(loops_.count()); ++i) (*loops_.bases[0])[loops_.offsets[0] + i] = Real(i);
  }

 private:
  Loops loops_;
};

}  // namespace
}  // namespace rnncells::shaped
