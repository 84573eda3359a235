// Runs a map kernel. One axis goes along the vectors and another down a tile's rows; the tile's
// values stay in L1, and each instruction reads and writes memory where it lies if it can.
#pragma once

#include "instructions.h"

namespace rnncells::shaped {
namespace {

constexpr Index kRegisterBytes = 16 << 10;  // for all of a map's values together, unless there are very many
constexpr Index kLeastTileVectors = 16, kMostTileVectors = 256;

class Map final : public Task {
 public:
  // The numbers that `Context::registers` needs for this kernel.
  static Index register_count(const Kernel& kernel) {
    return std::max<Index>(kRegisterBytes / sizeof(Real), kernel.lines.size() * kLeastTileVectors * kLanes) + kLanes;
  }

  Map(const Kernel& kernel, Loops loops, Context& context) : kernel_(kernel), context_(context) {
    const double cycles = loops.count() * kernel.lines.size() / kLanes;
    is_idle = !loops.share(context.member, cycles, [](const Axis&) { return 1; });
    is_solo = loops.is_solo;
    if (is_idle) return;
    last_reads_.resize(kernel.lines.size());
    for (Index i = 0; i < Index(kernel.lines.size()); ++i)
      for (Index arg : kernel.lines[i].args)
        if (arg != kNone) last_reads_[arg] = i;
    across_ = loops.take(best_axis(loops, [&](const Axis& axis) { return -cost_across(loops, axis); }));
    const Index vectors = std::clamp(kRegisterBytes / kVectorBytes / most_live(), kLeastTileVectors, kMostTileVectors);
    down_ = loops.take(best_axis(loops, [&](const Axis& axis) { return merit_down(axis, vectors); }));
    cut_tiles(loops, vectors);
    translate(loops);
  }

  void run() override {
    if (is_one_tile_) {
      Vec last{};
      for (const Instruction& x : code_)
        if (x.follow) last = x.follow(x, last);
        else x.run(x, tile_), last = Vec{};
      return;
    }
    const Index* index = odometer_.index.data() + odometer_.index.size() - 2;
    odometer_.start();
    do {
      if (is_ragged_) tile_.resize(std::min(rows_, down_.size - index[0] * rows_), std::min(columns_, across_.size - index[1] * columns_));
      tile_.moved = odometer_.moved;
      for (const Instruction& x : code_) x.run(x, tile_);
    } while (odometer_.advance());
  }

 private:
  template <class Merit>
  static Index best_axis(const Loops& loops, Merit merit) {
    Index best = kNone;
    double most = -Limits::infinity();
    for (Index i = 0; i < Index(loops.axes.size()); ++i)
      if (const double own = merit(loops.axes[i]); own >= most) best = i, most = own;
    return best;
  }

  // Roughly the cycles for each number, with this axis along the vectors.
  double cost_across(const Loops& loops, const Axis& axis) const {
    const double each = 1.0 / axis.size, vector = vectors_in(axis.size) * each;
    double cost = 0;
    for (const Line& line : kernel_.lines) {
      if (line.action < Action::read) {
        cost += line.action == Action::compute ? 2 * vector + 0.3 * each : 0;
        continue;
      }
      const Index stride = axis.strides[line.place];
      const bool reads = line.action == Action::read, has_tail = axis.size % kLanes && !(reads && loops.is_own[line.place]);
      if (stride == 1) cost += has_tail ? vector + (reads || axis.size > kLanes ? 2 * each : 1) : 0;
      else cost += stride ? 1 : reads ? each : 3 * each + vector;
    }
    return cost;
  }

  // A tile should be full, and its rows should let a strided operand be transposed in registers.
  double merit_down(const Axis& axis, Index vectors) const {
    double merit = std::min<double>(axis.size * vectors_in(across_.size), vectors);
    for (Index place = 0; place < Index(axis.strides.size()); ++place)
      if (axis.strides[place] == 1 && std::abs(across_.strides[place]) > 1 && axis.size >= kLanes) merit += vectors;
    return merit;
  }

  Index most_live() const {
    Index live = 0, most = 1;
    std::vector<Index> ending(last_reads_.size());
    for (Index i = 0; i < Index(last_reads_.size()); ++i) {
      const Action action = kernel_.lines[i].action;
      if (action == Action::compute || action == Action::read) ++live, ++ending[last_reads_[i]];
      most = std::max(most, live), live -= ending[i];
    }
    return most;
  }

  void cut_tiles(Loops& loops, Index vectors) {
    bool transposes = false;
    for (Index place = 0; place < Index(loops.offsets.size()); ++place)
      transposes |= down_.strides[place] == 1 && std::abs(across_.strides[place]) > 1 && down_.size >= kLanes;
    const Index all = vectors_in(across_.size), wide = ceil_div(all, ceil_div(all, transposes ? vectors / kLanes : vectors));
    columns_ = std::min(wide * kLanes, across_.size);
    const Index tall = vectors / wide >= kLanes ? vectors / wide / kLanes * kLanes : vectors / wide;
    rows_ = std::min(tall, down_.size);
    for (const auto& [axis, size] : {std::pair{&down_, rows_}, std::pair{&across_, columns_}}) {
      Axis& tiles = loops.axes.emplace_back(Axis{ceil_div(axis->size, size), false, axis->strides});
      for (Index& stride : tiles.strides) stride *= size;
      is_ragged_ |= axis->size % size != 0;
    }
    tile_.resize(rows_, columns_), tile_.moved = 0;
    is_one_tile_ = loops.count() == 1;
    if (!is_one_tile_) odometer_.set(loops, loops.axes);
  }

  // A place, with its columns' stride in numbers.
  Operand memory(const Loops& loops, Index place) const {
    const Index row = down_.strides[place], column = across_.strides[place];
    if (is_one_tile_) return {loops.bases[place], loops.offsets[place], row, column};
    return {&odometer_.at[place], 0, row, column};
  }

  static Operand as_vectors(Operand x) { return x.column = kLanes, x; }

  // The axes outside the tile along which a place stays where it is.
  static std::uint64_t still(const Loops& loops, Index place) {
    std::uint64_t bits = 0;
    for (Index i = 0; i < Index(loops.axes.size()); ++i)
      bits |= std::uint64_t(loops.axes[i].strides[place] == 0 || loops.axes[i].size == 1) << i;
    return bits;
  }

  Operand new_register(Index line, Index row, Index column) {
    const Index size = rows_ * vectors_in(columns_) * kLanes;
    if (free_.empty()) free_.push_back(registers_++ * size);
    held_[line] = free_.back(), free_.pop_back();
    return {&context_.registers, held_[line], row, column};
  }

  // Memory that lasts as long as this task, for what no tile changes.
  Operand lasting(Index count, Index row, Index column) {
    const Index offset = constants_.size();
    constants_.resize(offset + count + kLanes), constants_start_ = constants_.data();
    return {&constants_start_, offset, row, column};
  }

  void translate(const Loops& loops) {
    const std::vector<Line>& lines = kernel_.lines;
    std::vector<Operand> values(lines.size());
    std::vector<bool> is_done(lines.size());
    held_.assign(lines.size(), kNone);
    for (Index i = 0; i < Index(lines.size()); ++i) {
      const Line& line = lines[i];
      Instruction x{};
      Operand* operands[] = {&x.a, &x.b, &x.c};
      for (int j = 0; j < 3; ++j)
        if (line.args[j] != kNone) *operands[j] = values[line.args[j]];
      if (line.action == Action::constant) {
        values[i] = lasting(0, 0, 0);
        store(values[i].start(), splat(line.value));
      } else if (line.action == Action::read) {
        values[i] = read(loops, i);
      } else if (line.action == Action::compute) {
        const Index next = i + 1 < Index(lines.size()) ? i + 1 : i;
        is_done[next] = lines[next].args[0] == i && is_whole_write(lines[next]);
        x.to = values[i] = is_done[next] ? as_vectors(memory(loops, lines[next].place)) : new_register(i, vectors_in(columns_) * kLanes, kLanes);
        compute(x, line);
      } else if (!is_done[i]) {
        write(loops, x, line);
      }
      for (Index arg : line.args)
        if (arg != kNone && last_reads_[arg] == i && held_[arg] != kNone) free_.push_back(std::exchange(held_[arg], kNone));
    }
  }

  bool is_whole_write(const Line& line) const {
    return line.action == Action::set && across_.strides[line.place] == 1 && across_.size % kLanes == 0;
  }

  Operand read(const Loops& loops, Index line) {
    const Index place = kernel_.lines[line].place, width = vectors_in(columns_) * kLanes;
    const Operand from = memory(loops, place);
    if (from.column == 1 && (loops.is_own[place] || across_.size % kLanes == 0)) return as_vectors(from);
    const Index row = !from.row ? 0 : from.column ? width : kLanes, column = from.column ? kLanes : 0;
    Instruction x{from.column ? move<true> : read_repeated, {}, from};
    if (loops.is_constant[place] && still(loops, place) + 1 == std::uint64_t{1} << loops.axes.size()) {
      x.to = lasting(rows_ * row + (from.column ? width : 0), row, column);
      x.a = {loops.bases[place], loops.offsets[place], from.row, from.column};
      x.run(x, tile_);
    } else {
      x.to = new_register(line, row, column);
      code_.push_back(x);
    }
    return x.to;
  }

  void compute(Instruction x, const Line& line) {
    const Index vectors = vectors_in(columns_);
    Operand* operands[] = {&x.to, &x.a, &x.b, &x.c};
    bool is_dense = columns_ == across_.size;
    for (const Operand* operand : operands) is_dense &= operand->row == operand->column * vectors;
    x.order = is_dense ? kAsOneRow : vectors < 4 && rows_ > vectors ? kByColumns : kByRows;
    if (x.order == kByColumns)
      for (Operand* operand : operands) std::swap(operand->row, operand->column);
    const Function& function = kFunctions[Index(line.op)];
    x.run = function.on_tile;
    if (is_one_tile_ && rows_ * vectors == 1) {
      auto is_last = [&](const Operand& y) { return !code_.empty() && code_.back().follow && y.base == code_.back().to.base && y.offset == code_.back().to.offset; };
      x.follow = function.on_vector[is_last(x.a) ? 1 : is_last(x.b) ? 2 : is_last(x.c) ? 3 : 0];
    }
    code_.push_back(x);
  }

  void write(const Loops& loops, Instruction x, const Line& line) {
    x.to = memory(loops, line.place), x.summed = still(loops, line.place), x.adds = line.action == Action::add_to;
    if (is_whole_write(line)) return x.to = as_vectors(x.to), compute(x, {Action::compute, Op::copy_});
    if (line.action == Action::set) x.run = move<false>;
    else if (line.action == Action::largest) x.run = Reduction<Largest, false>::run;
    else x.run = line.args[1] == kNone ? Reduction<Sum, false>::run : Reduction<Sum, true>::run;
    code_.push_back(x);
  }

  std::vector<Instruction> code_;
  Tile tile_;
  bool is_one_tile_, is_ragged_ = false;
  Odometer odometer_;
  Axis across_, down_;
  Index rows_, columns_;  // of a whole tile
  const Kernel& kernel_;
  Context& context_;
  std::vector<Real> constants_;
  Real* constants_start_;
  std::vector<Index> last_reads_, held_, free_;  // by line; each line's register; and those not in use
  Index registers_ = 0;
};

}  // namespace
}  // namespace rnncells::shaped
