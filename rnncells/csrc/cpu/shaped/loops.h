// A kernel's nest with the strides of real memory, and one thread's share of it.
#pragma once

#include <limits>
#include <vector>

#include "../arena.h"
#include "../team.h"
#include "program.h"

namespace rnncells::shaped {
namespace {

// What a thread's kernels know of its buffers.
struct Context {
  const Program& program;
  const Member& member;
  Arena& arena;
  std::vector<Memory> memory;  // by buffer; `data` is for the team's first row at the first step
  std::vector<Real*> current;  // by buffer, for the rows and the step at hand
  Real* registers;             // for the tiles of a map

  Role role(const Kernel& kernel, Index place) const { return program.buffers[kernel.buffers[place]].role; }
};

class Loops {
 public:
  std::vector<Axis> axes;  // outermost first
  std::vector<Index> offsets;
  std::vector<Real* const*> bases;
  std::vector<bool> is_constant;  // the same numbers throughout the call
  std::vector<bool> is_own;       // the engine's memory, which may be read a vector past its end
  bool is_solo = true;            // the team's first member runs all of it

  // A lookup's first axis stays first, since an index picks along it.
  Loops(const Kernel& kernel, const Context& context, Phase phase, Index steps, Index rows) {
    const Index places = kernel.buffers.size(), first = kernel.kind == Kind::gather || kernel.kind == Kind::deposit;
    Axis time{steps, true, {}}, batch{rows, true, {}};
    axes = kernel.axes;
    bool may_pad = context.program.rows_in_lanes && !first && phase != kOnce;
    for (Index place = 0; place < places; ++place) {
      const Memory& memory = context.memory[kernel.buffers[place]];
      const Role role = context.role(kernel, place);
      for (Axis& axis : axes) axis.strides[place] *= memory.column;
      time.strides.push_back(memory.step), batch.strides.push_back(memory.row);
      offsets.push_back(kernel.offsets[place] * memory.column);
      bases.push_back(&context.current[kernel.buffers[place]]);
      is_constant.push_back(role == Role::param || (role == Role::once && phase != kOnce));
      is_own.push_back(role >= Role::once);
      may_pad &= is_own.back() || is_constant.back();
      if (writes(kernel, place)) time.divisible &= memory.step != 0, batch.divisible &= memory.row != 0;
    }
    if (may_pad) batch.size = vectors_in(rows) * kLanes;  // the spare lanes belong to no running row
    axes.insert(context.program.rows_in_lanes ? axes.end() : axes.begin() + first, std::move(batch));
    axes.insert(axes.begin() + first, std::move(time));
    merge(first);
  }

  static bool writes(const Kernel& kernel, Index place) {
    for (const Line& line : kernel.lines)
      if (line.action >= Action::set && line.place == place) return true;
    return kernel.lines.empty() && place == 0;
  }

  double count() const {
    double product = 1;
    for (const Axis& axis : axes) product *= axis.size;
    return product;
  }

  // Keeps this member's part of the axis that `merit` likes best. False if it has none.
  // `cycles` is a rough cost of all of it.
  template <class Merit>
  bool share(const Member& member, double cycles, Merit merit) {
    Axis* best = nullptr;
    double most = 0;
    for (Axis& axis : axes) {
      const Index pieces = ceil_div(axis.size, quantum(axis));
      const double speedup = double(pieces) / ceil_div(pieces, member.size), score = speedup * merit(axis);
      if (axis.divisible && speedup > 1 && score > most * 1.05) best = &axis, most = score;
    }
    if (!best || cycles < kLeastSharedCycles) return member.rank == 0;
    const Range own = nth_part(ceil_div(best->size, quantum(*best)), member.rank, member.size);
    const Index begin = own.begin * quantum(*best), end = std::min(own.end * quantum(*best), best->size);
    for (Index place = 0; place < Index(offsets.size()); ++place) offsets[place] += begin * best->strides[place];
    best->size = end - begin, is_solo = false;
    return begin < end;
  }

  // Takes the axis out of the list; one of size 1 if `index` is kNone.
  Axis take(Index index) {
    if (index == kNone) return {1, false, std::vector<Index>(offsets.size())};
    Axis axis = std::move(axes[index]);
    axes.erase(axes.begin() + index);
    return axis;
  }

 private:
  static constexpr double kLeastSharedCycles = 1500;  // a barrier, and fetching what another core wrote

  // Members must not share a cache line, nor a vector.
  static Index quantum(const Axis& axis) {
    return std::count(axis.strides.begin(), axis.strides.end(), 1) ? kLine : 1;
  }

  void merge(Index first) {
    axes.erase(std::remove_if(axes.begin() + first, axes.end(), [](const Axis& x) { return x.size == 1; }), axes.end());
    for (Index outer = Index(axes.size()) - 1; outer >= first; --outer)
      for (Index inner = first; inner < Index(axes.size()); ++inner) {
        bool joins = inner != outer && axes[inner].divisible == axes[outer].divisible;
        for (Index place = 0; joins && place < Index(offsets.size()); ++place)
          joins = axes[outer].strides[place] == axes[inner].strides[place] * axes[inner].size;
        if (!joins) continue;
        axes[inner].size *= axes[outer].size;
        axes.erase(axes.begin() + outer);
        break;
      }
  }
};

// Visits each combination of some axes, and keeps a pointer for each place.
class Odometer {
 public:
  std::vector<Real*> at;
  std::vector<Index> index;
  std::uint64_t moved = 0;  // a bit for each axis whose index is not zero

  void set(const Loops& loops, const std::vector<Axis>& axes) {
    bases_ = loops.bases, offsets_ = loops.offsets;
    at.resize(bases_.size()), index.resize(axes.size()), jumps_.resize(axes.size() * at.size());
    std::vector<Index> back(at.size());
    for (Index i = Index(axes.size()) - 1; i >= 0; --i)
      for (Index place = 0; place < Index(at.size()); ++place) {
        jumps_[i * at.size() + place] = axes[i].strides[place] - back[place];
        back[place] += (axes[i].size - 1) * axes[i].strides[place];
      }
    for (const Axis& axis : axes) sizes_.push_back(axis.size);
  }

  RNNCELLS_INLINE void start() {
    for (Index place = 0; place < Index(at.size()); ++place) at[place] = *bases_[place] + offsets_[place];
  }

  // False after the last visit, when all indices are zero again.
  RNNCELLS_INLINE bool advance() {
    const Index places = at.size();
    for (Index i = Index(sizes_.size()) - 1; i >= 0; --i) {
      if (++index[i] < sizes_[i]) {
        const Index* jumps = &jumps_[i * places];
        for (Index place = 0; place < places; ++place) at[place] += jumps[place];
        return moved |= std::uint64_t{1} << i, true;
      }
      index[i] = 0, moved &= ~(std::uint64_t{1} << i);
    }
    return false;
  }

 private:
  std::vector<Real* const*> bases_;
  std::vector<Index> offsets_, sizes_, jumps_;
};

// A kernel that is ready to run, for some number of steps and rows.
struct Task {
  bool is_solo = true, is_idle = false;
  virtual void run() = 0;
  virtual ~Task() = default;
};

}  // namespace
}  // namespace rnncells::shaped
