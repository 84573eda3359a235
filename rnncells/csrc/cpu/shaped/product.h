// Runs a contraction of any axes as matrix products, through tables of offsets.
//
// One operand's numbers are broadcast, and read where they lie. The other's go along the vectors, and
// are packed unless they lie in line already. Which operand does what is chosen by cost.
#pragma once

#include "../tiles.h"
#include "loops.h"

namespace rnncells::shaped {
namespace {

// The packed operand of one kernel. It outlasts the tasks, so that a weight is packed once in a call.
struct Packed {
  Real* data = nullptr;
  Index capacity = 0;
  std::vector<Index> contents;  // what identifies the weight and its layout; empty for anything else
};

struct GeneralTile {
  const Real *a, *b;
  Real* c;
  const Index *a_rows, *a_depth, *c_rows, *c_columns;
  const bool* is_in_line;  // by vector: all its lanes are adjacent in the result
  Index depth, b_step, columns;
  bool adds;

  template <int R, int V>
  static void run(GeneralTile& tile, Index row) {
    constexpr int kChains = R * V < 8 && 2 * R * V + V < kRegisters ? 2 : 1;  // enough to hide an FMA's latency
    Vec sums[kChains][R][V] = {};
    const Real* rows[R];
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r) rows[r] = tile.a + tile.a_rows[row + r];
    const Real* b = tile.b;
    const Index *offset = tile.a_depth, *end = offset + tile.depth, b_step = tile.b_step;
    auto add = [&](Vec(&to)[R][V]) __attribute__((always_inline)) {
#if defined(RNNCELLS_BY_LANE)
      const Index k = *offset++;
      add_row(to, b, [&](int r) { return rows[r] + k; });
#else
      Vec columns[V];
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) columns[v] = load(b + v * kLanes);
      const Index k = *offset++;
      RNNCELLS_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec factor = splat(rows[r][k]);
        RNNCELLS_UNROLL
        for (int v = 0; v < V; ++v) to[r][v] += factor * columns[v];
      }
#endif
      b += b_step;
    };
    if (tile.depth % 2) add(sums[0]);
    while (offset != end) add(sums[0]), add(sums[kChains - 1]);
    RNNCELLS_UNROLL
    for (int v = 0; v < V; ++v) {
      Vec column[R];
      RNNCELLS_UNROLL
      for (int r = 0; r < R; ++r) column[r] = kChains > 1 ? sums[0][r][v] + sums[kChains - 1][r][v] : sums[0][r][v];
      if (!tile.is_in_line[v]) {
        Vec spilled[R];
        RNNCELLS_UNROLL
        for (int r = 0; r < R; ++r) spilled[r] = column[r];
        tile.scatter(spilled, row, R, v * kLanes);
        continue;
      }
      RNNCELLS_UNROLL
      for (int r = 0; r < R; ++r) {
        Real* to = tile.c + tile.c_rows[row + r] + tile.c_columns[v * kLanes];
        store(to, tile.adds ? load(to) + column[r] : column[r]);
      }
    }
  }

  // Writes a vector of each row, one run of adjacent columns at a time.
  __attribute__((noinline)) void scatter(const Vec* sums, Index row, Index rows, Index column) const {
    const Index count = std::min(kLanes, columns - column), *places = c_columns + column, *starts = c_rows + row;
    for (Index i = 0, run; i < count; i += run) {
      for (run = 1; i + run < count && places[i + run] == places[i] + run;) ++run;
      const Real* from = reinterpret_cast<const Real*>(sums) + i;
      Real* first = c + places[i];
      if (run > 1)
        for (Index r = 0; r < rows; ++r) {
          const Vec x = load(from + r * kLanes, run);
          store(first + starts[r], adds ? load(first + starts[r], run) + x : x, run);
        }
      else if (adds) for (Index r = 0; r < rows; ++r) first[starts[r]] += from[r * kLanes];
      else for (Index r = 0; r < rows; ++r) first[starts[r]] = from[r * kLanes];
    }
  }
};

class Product final : public Task {
 public:
  // `runs` is about how often it will run in this call.
  Product(const Kernel& kernel, Loops loops, Context& context, Packed& packed, Index runs)
      : packed_(packed), adds_(kernel.adds) {
    // The more of the operands an axis divides, the less each member has to fetch.
    double sizes[3] = {1, 1, 1};
    for (const Axis& x : loops.axes)
      for (int place : {0, 1, 2}) sizes[place] *= x.strides[place] ? x.size : 1;
    auto merit = [&](const Axis& x) { return sizes[0] + (x.strides[1] ? sizes[1] : 0) + (x.strides[2] ? sizes[2] : 0); };
    is_idle = !loops.share(context.member, loops.count() / kLanes, merit);
    is_solo = loops.is_solo;
    if (is_idle) return;
    const Sides first(loops, 1, runs), second(loops, 2, runs);
    const Sides& sides = first.cycles < second.cycles ? first : second;
    a_ = 3 - sides.b, b_ = sides.b, packs_ = sides.packs, b_step_ = sides.b_step;
    a_rows_ = offsets(sides.rows, a_), c_rows_ = offsets(sides.rows, 0);
    a_depth_ = offsets(sides.depth, a_), c_columns_ = offsets(sides.columns, 0);
    is_in_line_ = std::make_unique<bool[]>(vectors_in(c_columns_.size()));
    for (Index j = 0; j < Index(c_columns_.size()); j += kLanes) is_in_line_[j / kLanes] = are_adjacent(c_columns_, j, kLanes);
    const Index rows = a_rows_.size(), vectors = vectors_in(c_columns_.size());
    panels_ = Parts(vectors, tile_vectors(rows));
    tiles_ = Parts(rows, most_rows(panels_.length(0)));
    slabs_ = Parts(a_depth_.size(), tiles_.count > 1 ? kSlabDepth : Index(a_depth_.size()));
    block_ = std::max<Index>(kBlockBytes / sizeof(Real) / (tiles_.length(0) * slabs_.length(0)), 1);
    odometer_.set(loops, sides.others);
    if (!packs_) return;
    b_depth_ = offsets(sides.depth, b_), b_columns_ = offsets(sides.columns, b_);
    size_ = b_depth_.size() * vectors * kLanes;
    if (loops.is_constant[b_]) describe(loops, sides);
    const Index needed = contents_.empty() ? slabs_.length(0) * kMostVectors * kLanes : size_ * Index(count(sides.others));
    if (needed > packed.capacity) packed = {context.arena.take<Real>(needed), needed, {}};
  }

  // A weight is packed whole, once. Anything else is packed a panel at a time, just before its use.
  void run() override {
    const bool is_packed = !contents_.empty() && packed_.contents == contents_;
    Real* packed = packed_.data;
    odometer_.start();
    do {
      for (Index slab = 0; slab < slabs_.count; ++slab)
        for (Index first = 0; first < tiles_.count; first += block_)
          multiply(packed, slab, {first, std::min(first + block_, tiles_.count)}, contents_.empty() || !(is_packed || first));
      packed += contents_.empty() ? 0 : size_;
    } while (odometer_.advance());
    if (packs_ && !is_packed) packed_.contents = contents_;
    backward_ = !backward_ && !adds_;  // where results overlap, their order has to be fixed
  }

 private:
  static constexpr Index kSlabDepth = 384, kBlockBytes = 192 << 10;  // a panel stays in L1, and a block of rows in L2

  static double count(const std::vector<Axis>& axes) {
    double product = 1;
    for (const Axis& axis : axes) product *= axis.size;
    return product;
  }

  // The axes by their part in the product, if place `b` goes along the vectors.
  struct Sides {
    Index b, b_step = 0;
    std::vector<Axis> rows, columns, depth, others;
    bool packs;
    double cycles;

    Sides(const Loops& loops, Index place, Index runs) : b(place) {
      for (const Axis& x : loops.axes) (!x.strides[0] ? depth : !x.strides[b] ? rows : !x.strides[3 - b] ? columns : others).push_back(x);
      auto by = [](Index place) { return [=](const Axis& x, const Axis& y) { return std::abs(x.strides[place]) > std::abs(y.strides[place]); }; };
      std::stable_sort(columns.begin(), columns.end(), by(0));
      std::stable_sort(depth.begin(), depth.end(), by(b));
      const double m = count(rows), n = count(columns), k = count(depth);
      const Index b_run = adjacent(columns, b), c_run = adjacent(columns, 0), vectors = vectors_in(n);
      bool is_even = true;
      for (Index i = 1; i < Index(depth.size()); ++i) is_even &= depth[i - 1].strides[b] == depth[i].strides[b] * depth[i].size;
      b_step = depth.empty() ? 0 : depth.back().strides[b];
      const bool may_stay = is_even && b_run == n && (Index(n) % kLanes == 0 || loops.is_own[b]);
      const double uses = loops.is_constant[b] ? runs : 1;
      packs = !may_stay || (m * uses > 4 * kMostRows && n * k * sizeof(Real) > (16 << 10) && std::abs(b_step) > kMostVectors * kLanes);
      const double packing = !packs ? 0 : b_run % kLanes == 0 || b_run == n ? 2 * k * vectors : std::abs(b_step) == 1 ? 0.5 * k * n : 1.2 * k * n;
      const double each = vectors == 1 || m == 1 ? 0.8 : 0.5;  // then loads take longer than the arithmetic
      const double writing = c_run % kLanes == 0 ? 2 * vectors : c_run > kLanes ? 2 * vectors + n / c_run * 2 * kLanes : 2 * n;
      cycles = m * (k * vectors * each + writing) + packing / uses;
    }

    // How many neighbours along these axes are adjacent at a place.
    static Index adjacent(const std::vector<Axis>& axes, Index place) {
      Index run = 1;
      for (auto x = axes.rbegin(); x != axes.rend() && x->strides[place] == run; ++x) run *= x->size;
      return run;
    }
  };

  static std::vector<Index> offsets(const std::vector<Axis>& axes, Index place) {
    std::vector<Index> found(Index(count(axes)));
    Index done = 1;
    for (auto x = axes.rbegin(); x != axes.rend(); done *= x++->size)
      for (Index i = done; i < done * x->size; ++i) found[i] = found[i - done] + x->strides[place];
    return found;
  }

  static bool are_adjacent(const std::vector<Index>& table, Index first, Index count) {
    bool found = first + count <= Index(table.size());
    for (Index i = 1; found && i < count; ++i) found = table[first + i] == table[first] + i;
    return found;
  }

  void describe(const Loops& loops, const Sides& sides) {
    contents_ = {b_, loops.offsets[b_], panels_.count, slabs_.count};
    for (const std::vector<Axis>* axes : {&sides.columns, &sides.depth, &sides.others}) {
      for (const Axis& x : *axes) contents_.push_back(x.size), contents_.push_back(x.strides[b_]);
      contents_.push_back(0);
    }
  }

  Real* panel_in(Real* packed, Index slab, Index panel) const {
    if (contents_.empty()) return packed;
    return packed + (slabs_.begin(slab) * vectors_in(c_columns_.size()) + slabs_.length(slab) * panels_.begin(panel)) * kLanes;
  }

  void pack_vector(Rows to, const Real* from, Index slab, Index column) const {
    const Index lanes = std::min<Index>(kLanes, b_columns_.size() - column), first = slabs_.begin(slab), depth = slabs_.length(slab);
    const Index *down = &b_depth_[first], *across = &b_columns_[column];
    if (are_adjacent(b_columns_, column, lanes)) {
      from += across[0];
      for (Index k = 0; k < depth; ++k) store(to.at(k), lanes == kLanes ? load(from + down[k]) : load(from + down[k], lanes));
      return;
    }
    for (Index k = 0; k < depth;) {
      Vec square[kLanes] = {};
      if (k + kLanes <= depth && are_adjacent(b_depth_, first + k, kLanes)) {
        RNNCELLS_UNROLL
        for (Index i = 0; i < kLanes; ++i) square[i] = load(from + down[k] + across[std::min(i, lanes - 1)]);
        transpose(square);
        RNNCELLS_UNROLL
        for (Index i = 0; i < kLanes; ++i) store(to.at(k + i), square[i]);
        k += kLanes;
      } else {
        for (Index i = 0; i < kLanes; ++i) *to.at(k, i) = from[down[k] + across[std::min(i, lanes - 1)]];
        ++k;
      }
    }
  }

  // Runs take the panels in alternate directions, so that each starts on numbers that are still cached.
  void multiply(Real* packed, Index slab, Range tiles, bool must_pack) {
    GeneralTile tile{odometer_.at[a_], nullptr, odometer_.at[0], a_rows_.data(), &a_depth_[slabs_.begin(slab)], c_rows_.data()};
    tile.depth = slabs_.length(slab), tile.adds = adds_ || slab > 0;
    for (Index i = 0; i < panels_.count; ++i) {
      const Index p = backward_ ? panels_.count - 1 - i : i, vectors = panels_.length(p), column = panels_.begin(p) * kLanes;
      Real* panel = packs_ ? panel_in(packed, slab, p) : odometer_.at[b_] + slabs_.begin(slab) * b_step_ + column;
      tile.b = panel, tile.b_step = packs_ ? vectors * kLanes : b_step_;
      for (Index v = 0; packs_ && must_pack && v < vectors; ++v)
        pack_vector({panel + v * kLanes, tile.b_step}, odometer_.at[b_], slab, column + v * kLanes);
      tile.c_columns = &c_columns_[column], tile.is_in_line = &is_in_line_[panels_.begin(p)], tile.columns = c_columns_.size() - column;
      for (Index t = tiles.begin; t < tiles.end; ++t) run_tile(tile, tiles_.begin(t), tiles_.length(t), vectors);
    }
  }

  Packed& packed_;
  bool adds_, packs_, backward_ = false;
  Index a_, b_, b_step_, block_, size_ = 0;
  std::vector<Index> a_rows_, a_depth_, b_depth_, b_columns_, c_rows_, c_columns_, contents_;
  std::unique_ptr<bool[]> is_in_line_;
  Parts panels_, tiles_, slabs_;
  Odometer odometer_;
};

}  // namespace
}  // namespace rnncells::shaped
