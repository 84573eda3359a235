// One thread's share of a dot stage. Its results are cut into vectors (`Column`), which are grouped
// into panels as wide as a register tile. Its depth is cut into slabs that stay in L2.
#pragma once

#include "arena.h"
#include "team.h"
#include "tiles.h"

namespace rnncells {
namespace {

alignas(kLineBytes) Real zero_vector[kLanes];

constexpr Rows kZeros{zero_vector, 0};

class Product {
 public:
  struct Plan {
    Range columns;  // this thread's, of each result
    Index rows;     // the most that a run will have
    bool packs;     // weights are copied into the order in which tiles read them
    bool streamed;  // they will not stay in cache
    bool is_dense;  // as in Layout, for the results
  };

  Product(const Program& program, const Stage& stage, const Rows* buffers, const Plan& plan, Arena& arena)
      : program_(&program), stage_(&stage), buffers_(buffers), plan_(plan) {
    bool transposed = false;
    for (const Result& result : stage.results)
      for (const Block& block : result.blocks) transposed |= block.transposed;
    cut_columns(plan.packs && !transposed, arena);
    if constexpr (kGroup > 1) {
      words_ = arena.take<Rows>(stage.factors.size());
      scalings_ = arena.take<Scaling>(plan.rows);
      for (Index i = 0; i < Index(stage.factors.size()); ++i) {
        const Index stride = padded_stride(words_in(width(i)));
        words_[i] = {arena.take<Real>(plan.rows * stride), stride};
      }
    }
    if (!plan.packs && can_stream(stage)) copied_ = arena.take<Real>(kTallestBand * kMostVectors * kLanes);
    if (!plan.packs && (!transposed || copied_)) return;
    panels_ = Parts(columns_.size, best_vectors(plan.rows, columns_.size));
    packed_ = arena.take<Real>(columns_.size * kLanes * cut_slabs(arena));
    find_places(arena);
  }

  // Whether tiles can read the stage's weights as they lie. That is so if all are transposed, as in a backward step.
  static bool can_stream(const Stage& stage) {
    for (const Result& result : stage.results)
      for (const Block& block : result.blocks)
        if (!block.transposed) return false;
    return kGroup == 1;
  }

  // Packs one direction's weights. Every call packs anew, since the user may have changed them in place.
  void bind(const Tensor* params) {
    params_ = params;
    for (const Slab& slab : slabs_)
      for (Index p = 0; p < panels_.count; ++p) {
        const Index vectors = panels_.length(p);
        Real* to = weights(slab, p);
        for (Index i = 0; i < slab.count; to += slab.terms[i++].depth * vectors * kLanes)
          for (Index v = 0; v < vectors; ++v) {
            const Column& column = columns_[panels_.begin(p) + v];
            for (Index j = 0; j < column.results; ++j)
              with_corner<Weight>(params, column.result[j].blocks[slab.terms[i].factor], [&](auto from) {
                pack({to + v * kLanes, vectors * kLanes}, from, column, slab.terms[i], j * column.lanes);
              });
          }
      }
  }

  bool is_packed() const { return packed_; }

  // `backward` reads the weights last to first. Alternating it starts each run on weights that are still cached.
  void run(Index rows, bool backward) {
    if constexpr (kGroup > 1)
      for (Index i = 0; i < Index(stage_->factors.size()); ++i)
        for (Index row = 0; row < rows; ++row)
          scalings_[row] = narrow(words_[i].at(row), buffers_[stage_->factors[i]].at(row), width(i));
    if (packed_) {
      if (rows != cut_rows_) cut_rows(rows);
      for (Index i = 0; i < slabs_.size; ++i) run_slab(slabs_[backward ? slabs_.size - 1 - i : i], i == 0, backward);
      for (Index i = columns_.size - 1; i >= 0 && columns_[i].joint.data; --i) separate(columns_[i], rows);
    } else if (copied_) {
      for (Index i = 0, count = stage_->results.size(); i < count; ++i)
        run_transposed(stage_->results[backward ? count - 1 - i : i], rows);
    } else {
      for (Index i = 0; i < columns_.size; ++i) run_unpacked(columns_[backward ? columns_.size - 1 - i : i], rows);
    }
    if constexpr (std::is_same_v<Weight, std::int8_t>) scale_sums(rows);
  }

 private:
  static constexpr Index kSlabDepth = 1280;  // a panel this deep, and its factors, stay in L2
  static constexpr Index kTallestBand = 128;

  // One vector of one result. If `joint` is set, it holds the leftover columns of one or more results, summed there.
  struct Column { const Result* result; Index first, lanes, results; Rows joint; };
  struct Slab { Term* terms; Index count, depth, offset; };

  Index width(Index factor) const { return program_->buffers[stage_->factors[factor]].width; }
  const Rows& as_words(Index factor) const { return kGroup > 1 ? words_[factor] : buffers_[stage_->factors[factor]]; }

  Real* weights(const Slab& slab, Index panel) const {
    return packed_ + (slab.offset * columns_.size + slab.depth * panels_.begin(panel)) * kLanes;
  }

  Place source(const Result& result, Index first) const {
    return result.source == kNone ? Place{&kZeros, 0} : Place{buffers_ + result.source, first};
  }

  // With `may_join`, leftover columns share vectors, which come last: four gates of 20 take 5 vectors of 16, not 8.
  void cut_columns(bool may_join, Arena& arena) {
    const Range columns = plan_.columns;
    const Index results = stage_->results.size(), rest = columns.size() % kLanes;
    const Index together = may_join && rest ? std::min(kLanes / rest, results) : 1;
    const Index end = together > 1 || plan_.is_dense ? columns.end - rest : columns.end;
    columns_ = {arena.take<Column>(vectors_in(columns.size()) * results), 0};
    for (const Result& result : stage_->results)
      for (Index first = columns.begin; first < end; first += kLanes)
        columns_[columns_.size++] = {&result, first, std::min(kLanes, end - first), 1, {}};
    for (Index i = 0; end < columns.end && i < results; i += together)
      columns_[columns_.size++] = {&stage_->results[i], end, rest, std::min(together, results - i),
                                   {arena.zeros((plan_.rows + 1) * kLanes), kLanes}};
  }

  void find_places(Arena& arena) {
    sources_ = arena.take<Place>(columns_.size), targets_ = arena.take<Place>(columns_.size);
    for (Index i = 0; i < columns_.size; ++i) {
      const Column& column = columns_[i];
      sources_[i] = column.joint.data ? Place{&kZeros, 0} : source(*column.result, column.first);
      targets_[i] = column.joint.data ? Place{&column.joint, 0} : Place{buffers_ + column.result->target, column.first};
    }
  }

  // Moves a joint vector's sums to their own results.
  void separate(const Column& column, Index rows) const {
    const Index lanes = plan_.is_dense && column.first ? column.lanes : kLanes;  // a whole vector would hit the next row's start
    for (Index j = 0; j < column.results; ++j) {
      const Rows to = buffers_[column.result[j].target].from(column.first), sums = column.joint.from(j * column.lanes);
      add_columns(to, source(column.result[j], column.first).rows(), sums, rows, lanes);
    }
  }

  // to = a + b in the first `lanes` columns, by a pass for each power of two in that number.
  template <Index Part = kLanes>
  static RNNCELLS_INLINE void add_columns(Rows to, Rows a, Rows b, Index rows, Index lanes) {
    typedef Sum Piece __attribute__((vector_size(Part * sizeof(Real)), aligned(sizeof(Real)), may_alias));
    const Index done = lanes & Part;
    for (Index row = 0; done && row < rows; ++row) *(Piece*)to.at(row) = *(const Piece*)a.at(row) + *(const Piece*)b.at(row);
    if constexpr (Part > 1) add_columns<Part / 2>(to.from(done), a.from(done), b.from(done), rows, lanes);
  }

  // An int8 stage has one factor and no sources, so its results are whole numbers until now.
  void scale_sums(Index rows) const {
    const Index count = plan_.columns.size(), whole = plan_.is_dense ? count / kLanes * kLanes : count;
    for (const Result& result : stage_->results)
      for (Index row = 0; row < rows; ++row) {
        const Scaling scaling = scalings_[row];
        Real* sums = buffers_[result.target].at(row, plan_.columns.begin);
        for (Index j = 0; j < whole; j += kLanes) store(sums + j, scaling.apply(load(sums + j)));
        if (whole < count) store(sums + whole, scaling.apply(load(sums + whole)), count - whole);
      }
  }

  // Cuts the factors into slabs, and gives their total depth.
  Index cut_slabs(Arena& arena) {
    const Index factors = stage_->factors.size(), most = factors + program_->depth(*stage_) / kSlabDepth;
    slabs_ = {arena.take<Slab>(most), 0};
    Term* term = arena.take<Term>(most);
    Index offset = 0;
    for (Index factor = 0; factor < factors; ++factor) {
      const Index words = words_in(width(factor));
      const Parts parts(vectors_in(words), kSlabDepth / kLanes);
      for (Index i = 0; i < parts.count; ++i) {
        const Index first = parts.begin(i) * kLanes, depth = std::min(parts.length(i) * kLanes, words - first);
        Slab* slab = slabs_.size ? slabs_.end() - 1 : nullptr;
        if (!slab || slab->depth + depth > kSlabDepth) *(slab = &slabs_[slabs_.size++]) = {term, 0, 0, offset};
        *term++ = {{&as_words(factor), first}, depth, factor};
        slab->count += 1, slab->depth += depth;
        offset += depth;
      }
    }
    return offset;
  }

  // Kept from step to step, since a division takes as long as a small product.
  void cut_rows(Index rows) {
    tiles_ = Parts(cut_rows_ = rows, most_rows(panels_.length(0)));
    const bool prefetches = plan_.streamed && tiles_.count > 1;
    ahead_step_ = prefetches ? std::min(kLineBytes, ceil_div(panels_.length(0) * kVectorBytes, tiles_.count)) : 0;
  }

  // Copies a column's weights into tile order. Its reads are too short for the hardware to prefetch, so it
  // prefetches a later column itself, which nearly halves the time for weights that are not in cache.
  template <class T>
  void pack(Rows to, RowsOf<T> from, const Column& column, const Term& term, Index lane) const {
    const Index end = width(term.factor);
    if (column.result->blocks[term.factor].transposed) {
      for (Index k = 0, row = term.words.first * kGroup; k < term.depth; ++k, row += kGroup) {
        for (Index i = 0; i < kGroup; ++i) __builtin_prefetch(from.at(row + i, column.first + 2 * kLineBytes / sizeof(T)), 0, 2);
        store(to.at(k), column_words(from.from(column.first), row, end, column.lanes));
      }
      return;
    }
    for (Index k = 0; k < term.depth; k += kLanes) {
      const Index first = (term.words.first + k) * kGroup, count = std::min(kLanes * kGroup, end - first);
      Vec square[kLanes];
      RNNCELLS_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        square[i] = i < column.lanes ? load_words(from.at(column.first + i, first), count) : Vec{};
      RNNCELLS_UNROLL
      for (Index i = 0; i < kLanes; ++i) __builtin_prefetch(from.at(column.first + kLanes + i, first), 0, 2);
      transpose(square);
      RNNCELLS_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        if (i < words_in(count)) lane ? store(to.at(k + i, lane), square[i], column.lanes) : store(to.at(k + i), square[i]);
    }
  }

  RNNCELLS_INLINE void run_slab(const Slab& slab, bool first, bool backward) const {
    const Index middle = tiles_.begin(tiles_.larger);  // the tiles above it are a row taller
    for (Index i = 0; i < panels_.count; ++i) {
      const Index p = backward ? panels_.count - 1 - i : i, column = panels_.begin(p);
      const Real* next = weights(slab, backward ? std::max<Index>(p - 1, 0) : p + 1);
      ProductTile tile{slab.terms, slab.terms + slab.count, weights(slab, p), (first ? sources_ : targets_) + column,
                       targets_ + column, reinterpret_cast<const char*>(next), ahead_step_};
      if ((tile.end_row = middle) > 0) run_tile(tile, 0, tiles_.size + 1, panels_.length(p));
      tile.end_row = cut_rows_, run_tile(tile, middle, tiles_.size, panels_.length(p));
    }
  }

  // For a few rows, packing would cost more than the product: the weights are read in place.
  void run_unpacked(const Column& column, Index rows) const {
    constexpr Index kMost = kRegisters > 16 ? 4 : kVectorBytes == 32 && kGroup == 1 ? 3 : 2;  // rows whose sums fit in registers
    if (rows == 1 && column.lanes == kLanes) return inner_products<1, true>(column, 0);  // a streaming step
    const Parts tiles(rows, kMost);
    for (Index t = 0; t < tiles.count; ++t) switch (const Index row = tiles.begin(t); tiles.length(t)) {
        case 1: inner_products<1>(column, row); break;
        case 2: inner_products<2>(column, row); break;
        case 3: inner_products<3>(column, row); break;
        default: inner_products<4>(column, row);
      }
  }

  // Reads transposed weights in place, a band of rows at a time, so that each row streams from memory.
  void run_transposed(const Result& result, Index rows) const {
    const Rows target = buffers_[result.target];
    for (Index row = 0; row < rows; ++row)
      for (Index j = plan_.columns.begin; j < plan_.columns.end; j += kLanes) store(target.at(row, j), load(source(result, j).rows().at(row)));
    // Measured: a taller band saves loads and stores of the sums, but is more streams than a prefetcher follows.
    const Index band = rows < 4 ? 16 : rows <= 12 ? 32 : rows <= 24 ? 64 : kTallestBand;
    const Index panel = tile_vectors(rows) * kLanes;
    const Parts tiles(rows, most_rows(tile_vectors(rows)));
    for (Index i = 0; i < Index(stage_->factors.size()); ++i) {
      const Rows weights = corner<Real>(params_, result.blocks[i]);
      for (Index k = 0; k < width(i); k += band)
        for (Index j = plan_.columns.begin; j < plan_.columns.end; j += panel) {
          const Index columns = std::min(panel, plan_.columns.end - j);
          UnpackedTile tile{as_words(i).from(k), {weights.at(k, j), weights.stride}, target.from(j), std::min(band, width(i) - k)};
          // A copy stays in L1 for many tiles, and a whole vector would read past the end of a row.
          if (band == kTallestBand || columns % kLanes) {
            for (Index n = 0; n < tile.depth; ++n) copy_in(copied_ + n * panel, tile.weights.at(n), columns);
            tile.weights = {copied_, panel};
          }
          for (Index t = 0; t < tiles.count; ++t) run_tile(tile, tiles.begin(t), tiles.length(t), vectors_in(columns));
        }
    }
  }

  template <int R, bool Whole = false>
  void inner_products(const Column& column, Index row) const {
    constexpr int N = std::min<int>(Whole && kGroup > 2 && kRegisters > 16 ? 16 : R == 1 ? 8 : 4, kLanes);  // rows of the weight at a time
    Vec folded[R][kLanes / N];
    const Index lanes = Whole ? kLanes : column.lanes;
    RNNCELLS_UNROLL
    for (Index group = 0; group < kLanes / N; ++group) {
      Vec sums[R][N] = {};
      for (Index i = 0; group * N < lanes && i < Index(stage_->factors.size()); ++i)
        with_corner<Weight>(params_, column.result->blocks[i], [&](auto weights) __attribute__((always_inline)) {
          weights.data = weights.at(column.first + group * N);
          accumulate_rows(sums, {as_words(i).at(row), as_words(i).stride}, weights, lanes - group * N, width(i));
        });
      RNNCELLS_UNROLL
      for (int r = 0; r < R; ++r) folded[r][group] = fold<N>(sums[r]);
    }
    const Rows from = source(*column.result, column.first).rows(), to = buffers_[column.result->target].from(column.first);
    for (int r = 0; r < R; ++r) store(to.at(row + r), add_sums(load(from.at(row + r)), fold<kLanes / N>(folded[r])));
  }

  const Program* program_;
  const Stage* stage_;
  const Rows* buffers_;
  const Plan plan_;
  const Tensor* params_ = nullptr;
  Rows* words_ = nullptr;        // the factors, if they have to be narrowed
  Scaling* scalings_ = nullptr;  // per row
  Span<Column> columns_;
  Span<Slab> slabs_;
  Place *sources_, *targets_;  // per column
  Parts panels_;               // of columns_
  Parts tiles_;                // of cut_rows_
  Index cut_rows_ = 0, ahead_step_ = 0;
  Real* packed_ = nullptr;  // [slab][panel][depth][the panel's vectors]
  Real* copied_ = nullptr;  // one panel of a band; set only if transposed weights are read in place
};

}  // namespace
}  // namespace rnncells
