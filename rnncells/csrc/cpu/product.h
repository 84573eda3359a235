// One thread's share of a dot stage. Its results are cut into vectors (`Column`), which are grouped
// into panels as wide as a register tile. Its depth is cut into slabs that stay in L2.
#pragma once

#include "arena.h"
#include "team.h"
#include "tiles.h"

namespace rnncells {
namespace {

alignas(kLineBytes) Real zero_vector[kLanes];

class Product {
 public:
  // `rows` is the most that a run will have. With `pack`, weights are copied into the order in
  // which tiles read them; `streamed` says that they will not stay in cache.
  Product(const Program& program, const Stage& stage, Range columns, Index rows, bool pack, bool streamed, Arena& arena)
      : program_(&program), stage_(&stage), streamed_(streamed), own_(columns) {
    bool transposed = false;
    for (const Result& result : stage.results)
      for (const Block& block : result.blocks) transposed |= block.transposed;
    cut_columns(columns, rows, pack && !transposed, arena);
    factors_ = arena.take<Rows>(stage.factors.size());
    if constexpr (kGroup > 1) {
      scalings_ = arena.take<Scaling>(rows);
      for (Index i = 0; i < Index(stage.factors.size()); ++i) {
        const Index stride = padded_stride(words_in(width(i)));
        factors_[i] = {arena.take<Real>(rows * stride), stride};
      }
    }
    if (!pack && can_stream(stage)) copied_ = arena.take<Real>(kTallestBand * kMostVectors * kLanes);
    if (!pack && (!transposed || copied_)) return;
    panels_ = Parts(columns_.size, tile_vectors(rows));
    packed_ = arena.take<Real>(columns_.size * kLanes * cut_slabs(arena));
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
  void run(const Rows* buffers, Index rows, bool backward) const {
    for (Index i = 0; i < Index(stage_->factors.size()); ++i) {
      const Rows factor = buffers[stage_->factors[i]];
      if constexpr (kGroup == 1) factors_[i] = factor;
      else for (Index row = 0; row < rows; ++row) scalings_[row] = narrow(factors_[i].at(row), factor.at(row), width(i));
    }
    if (packed_) {
      const Parts tiles(rows, most_rows(panels_.length(0)));
      for (Index i = 0; i < slabs_.size; ++i)
        run_slab(slabs_[backward ? slabs_.size - 1 - i : i], buffers, tiles, i == 0, backward);
      for (Index i = columns_.size - 1; i >= 0 && columns_[i].joint; --i) separate(columns_[i], buffers, rows);
    } else if (copied_) {
      for (Index i = 0, count = stage_->results.size(); i < count; ++i)
        run_transposed(stage_->results[backward ? count - 1 - i : i], buffers, rows);
    } else {
      for (Index i = 0; i < columns_.size; ++i)
        run_unpacked(columns_[backward ? columns_.size - 1 - i : i], buffers, rows);
    }
    if constexpr (std::is_same_v<Weight, std::int8_t>)  // such a stage has one factor and no sources
      for (Index row = 0; row < rows; ++row)
        for (const Column& column : columns_)
          for (Index j = 0; j < column.results; ++j) {
            Real* sums = buffers[column.result[j].target].at(row, column.first);
            store(sums, scalings_[row].apply(load(sums)));
          }
  }

 private:
  static constexpr Index kSlabDepth = 1280;  // a panel this deep, and its factors, stay in L2
  static constexpr Index kTallestBand = 128;

  // One vector of one result. If `joint` is set, it holds the leftover columns of several results, summed there.
  struct Column { const Result* result; Index first, lanes, results; Real* joint; };
  struct Term { Index factor, first, depth; };  // some words of one factor
  struct Slab { Term terms[kMostTerms]; Index count, depth, offset; };

  Index width(Index factor) const { return program_->buffers[stage_->factors[factor]].width; }

  Real* weights(const Slab& slab, Index panel) const {
    return packed_ + (slab.offset * columns_.size + slab.depth * panels_.begin(panel)) * kLanes;
  }

  static Rows source(const Result& result, Index first, const Rows* buffers) {
    return result.source == kNone ? Rows{zero_vector, 0} : buffers[result.source].from(first);
  }

  // With `may_join`, leftover columns share vectors, which come last: four gates of 20 take 5 vectors of 16, not 8.
  void cut_columns(Range columns, Index rows, bool may_join, Arena& arena) {
    const Index results = stage_->results.size(), rest = columns.size() % kLanes;
    const Index together = may_join && rest ? std::min(kLanes / rest, results) : 1;
    const Index end = together > 1 ? columns.end - rest : columns.end;
    columns_ = {arena.take<Column>(vectors_in(columns.size()) * results), 0};
    for (const Result& result : stage_->results)
      for (Index first = columns.begin; first < end; first += kLanes)
        columns_[columns_.size++] = {&result, first, std::min(kLanes, end - first), 1, nullptr};
    for (Index i = 0; end < columns.end && i < results; i += together)
      columns_[columns_.size++] = {&stage_->results[i], end, rest, std::min(together, results - i),
                                   arena.zeros((rows + 1) * kLanes)};
  }

  // Moves a joint vector's sums to their own results.
  static void separate(const Column& column, const Rows* buffers, Index rows) {
    for (Index j = 0; j < column.results; ++j) {
      const Rows from = source(column.result[j], column.first, buffers);
      const Rows to = buffers[column.result[j].target].from(column.first);
      const Real* sums = column.joint + j * column.lanes;
      for (Index row = 0; row < rows; ++row) store(to.at(row), add_sums(load(from.at(row)), load(sums + row * kLanes)));
    }
  }

  // Cuts the factors into slabs, and gives their total depth.
  Index cut_slabs(Arena& arena) {
    const Index factors = stage_->factors.size();
    slabs_ = {arena.take<Slab>(factors + program_->depth(*stage_) / kSlabDepth), 0};
    Index offset = 0;
    for (Index factor = 0; factor < factors; ++factor) {
      const Index words = words_in(width(factor));
      const Parts parts(vectors_in(words), kSlabDepth / kLanes);
      for (Index i = 0; i < parts.count; ++i) {
        const Index first = parts.begin(i) * kLanes, depth = std::min(parts.length(i) * kLanes, words - first);
        Slab* slab = slabs_.size ? slabs_.end() - 1 : nullptr;
        if (!slab || slab->count == kMostTerms || slab->depth + depth > kSlabDepth)
          *(slab = &slabs_[slabs_.size++]) = {{}, 0, 0, offset};
        slab->terms[slab->count++] = {factor, first, depth};
        slab->depth += depth;
        offset += depth;
      }
    }
    return offset;
  }

  // Copies a column's weights into tile order. Its reads are too short for the hardware to prefetch, so it
  // prefetches a later column itself, which nearly halves the time for weights that are not in cache.
  template <class T>
  void pack(Rows to, RowsOf<T> from, const Column& column, const Term& term, Index lane) const {
    const Index end = width(term.factor);
    if (column.result->blocks[term.factor].transposed) {
      for (Index k = 0, row = term.first * kGroup; k < term.depth; ++k, row += kGroup) {
        for (Index i = 0; i < kGroup; ++i) __builtin_prefetch(from.at(row + i, column.first + 2 * kLineBytes / sizeof(T)), 0, 2);
        store(to.at(k), column_words(from.from(column.first), row, end, column.lanes));
      }
      return;
    }
    for (Index k = 0; k < term.depth; k += kLanes) {
      const Index first = (term.first + k) * kGroup, count = std::min(kLanes * kGroup, end - first);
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

  void run_slab(const Slab& slab, const Rows* buffers, const Parts& tiles, bool first, bool backward) const {
    ProductTile tile;
    tile.terms = slab.count;
    for (Index i = 0; i < slab.count; ++i) {
      tile.factors[i] = factors_[slab.terms[i].factor].from(slab.terms[i].first);
      tile.depths[i] = slab.terms[i].depth;
    }
    tile.ahead_step = streamed_ && tiles.count > 1 ? std::min(kLineBytes, ceil_div(panels_.length(0) * kVectorBytes, tiles.count)) : 0;
    for (Index i = 0; i < panels_.count; ++i) {
      const Index p = backward ? panels_.count - 1 - i : i, vectors = panels_.length(p);
      for (Index v = 0; v < vectors; ++v) {
        const Column& column = columns_[panels_.begin(p) + v];
        tile.targets[v] = column.joint ? Rows{column.joint, kLanes} : buffers[column.result->target].from(column.first);
        tile.sources[v] = !first ? tile.targets[v] : column.joint ? Rows{zero_vector, 0} : source(*column.result, column.first, buffers);
      }
      tile.weights = weights(slab, p);
      tile.ahead = reinterpret_cast<const char*>(weights(slab, backward ? std::max<Index>(p - 1, 0) : p + 1));
      for (Index t = 0; t < tiles.count; ++t) run_tile(tile, tiles.begin(t), tiles.length(t), vectors);
    }
  }

  // For a few rows, packing would cost more than the product: the weights are read in place.
  void run_unpacked(const Column& column, const Rows* buffers, Index rows) const {
    constexpr Index kMost = kRegisters > 16 ? 4 : kVectorBytes == 32 && kGroup == 1 ? 3 : 2;  // rows whose sums fit in registers
    if (rows == 1 && column.lanes == kLanes) return inner_products<1, true>(column, buffers, 0);  // a streaming step
    const Parts tiles(rows, kMost);
    for (Index t = 0; t < tiles.count; ++t) switch (const Index row = tiles.begin(t); tiles.length(t)) {
        case 1: inner_products<1>(column, buffers, row); break;
        case 2: inner_products<2>(column, buffers, row); break;
        case 3: inner_products<3>(column, buffers, row); break;
        default: inner_products<4>(column, buffers, row);
      }
  }

  // Reads transposed weights in place, a band of rows at a time, so that each row streams from memory.
  void run_transposed(const Result& result, const Rows* buffers, Index rows) const {
    const Rows target = buffers[result.target];
    for (Index row = 0; row < rows; ++row)
      for (Index j = own_.begin; j < own_.end; j += kLanes) store(target.at(row, j), load(source(result, j, buffers).at(row)));
    // Measured: a taller band saves loads and stores of the sums, but is more streams than a prefetcher follows.
    const Index band = rows < 4 ? 16 : rows <= 12 ? 32 : rows <= 24 ? 64 : kTallestBand;
    const Index panel = tile_vectors(rows) * kLanes;
    const Parts tiles(rows, most_rows(tile_vectors(rows)));
    for (Index i = 0; i < Index(stage_->factors.size()); ++i) {
      const Rows weights = corner<Real>(params_, result.blocks[i]);
      for (Index k = 0; k < width(i); k += band)
        for (Index j = own_.begin; j < own_.end; j += panel) {
          const Index columns = std::min(panel, own_.end - j);
          UnpackedTile tile{factors_[i].from(k), {weights.at(k, j), weights.stride}, target.from(j), std::min(band, width(i) - k)};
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
  void inner_products(const Column& column, const Rows* buffers, Index row) const {
    constexpr int N = std::min<int>(Whole && kGroup > 2 && kRegisters > 16 ? 16 : R == 1 ? 8 : 4, kLanes);  // rows of the weight at a time
    Vec folded[R][kLanes / N];
    const Index lanes = Whole ? kLanes : column.lanes;
    RNNCELLS_UNROLL
    for (Index group = 0; group < kLanes / N; ++group) {
      Vec sums[R][N] = {};
      for (Index i = 0; group * N < lanes && i < Index(stage_->factors.size()); ++i)
        with_corner<Weight>(params_, column.result->blocks[i], [&](auto weights) __attribute__((always_inline)) {
          weights.data = weights.at(column.first + group * N);
          accumulate_rows(sums, {factors_[i].at(row), factors_[i].stride}, weights, lanes - group * N, width(i));
        });
      RNNCELLS_UNROLL
      for (int r = 0; r < R; ++r) folded[r][group] = fold<N>(sums[r]);
    }
    const Rows from = source(*column.result, column.first, buffers), to = buffers[column.result->target].from(column.first);
    for (int r = 0; r < R; ++r) store(to.at(row + r), add_sums(load(from.at(row + r)), fold<kLanes / N>(folded[r])));
  }

  const Program* program_;
  const Stage* stage_;
  const Tensor* params_ = nullptr;
  bool streamed_;
  Range own_;                    // this thread's columns of each result
  Rows* factors_;                // as words
  Scaling* scalings_ = nullptr;  // per row
  Span<Column> columns_;
  Span<Slab> slabs_;
  Parts panels_;            // of columns_
  Real* packed_ = nullptr;  // [slab][panel][depth][the panel's vectors]
  Real* copied_ = nullptr;  // one panel of a band; set only if transposed weights are read in place
};

}  // namespace
}  // namespace rnncells
