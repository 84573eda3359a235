// The inner loops of matrix products: a tile of R rows by V vectors, summed in registers.
#pragma once

#include <array>

#include "format.h"
#include "lane_tiles.h"

namespace rnncells {
namespace {

constexpr int kMostRows = 8, kMostVectors = 4;

#if defined(RNNCELLS_BY_LANE)
// The tallest tile that leaves a register for each row's factors, and one for weights.
constexpr int most_rows(int vectors) { return std::min(kMostRows, (kRegisters - 1) / (vectors + 1)); }
#elif defined(RNNCELLS_WIDENED)
// The tallest tile that leaves registers for a row of weights, one broadcast and one product.
constexpr int most_rows(int vectors) { return std::min(kMostRows, (kRegisters - 2) / vectors - 1); }
#else
// The tallest tile that leaves registers for a row of weights and one broadcast.
constexpr int most_rows(int vectors) { return std::min(kMostRows, (kRegisters - 1) / vectors - 1); }
#endif

// sums[r][v] += a[r * a_row + k * a_step] * (vector v of b + k * b_step), for each k < depth, on words.
// Each k also prefetches the cache line at `ahead`, which advances by `ahead_step`.
template <int R, int V>
RNNCELLS_INLINE void accumulate(Vec (&sums)[R][V], const Real* a, Index a_row, Index a_step, const Real* b,
                                Index b_step, Index depth, const char*& ahead, Index ahead_step) {
#if defined(RNNCELLS_BY_LANE)
  // Each caller gives a constant 1 for one of a's strides. The first test drops the loop that it does not need.
  if ((__builtin_constant_p(a_row) && a_row == 1) || a_step != 1) accumulate_across(sums, a, a_step, b, b_step, depth);
  else accumulate_along(sums, a, a_row, b, b_step, depth, ahead, ahead_step);
#else
  auto add = [&](Vec(&to)[R][V]) __attribute__((always_inline)) {
    Vec weights[V];
    RNNCELLS_UNROLL
    for (int v = 0; v < V; ++v) weights[v] = load(b + v * kLanes);
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec factor = splat_word(a + r * a_row);
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) to[r][v] = multiply_add(to[r][v], factor, weights[v]);
    }
    a += a_step;
    b += b_step;
  };
  if constexpr (R * V < 8 && 2 * R * V + V < kRegisters) {  // too few sums to hide an FMA's latency
    Vec others[R][V] = {};
    for (; depth > 1; depth -= 2) add(sums), add(others);
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r)
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = add_sums(sums[r][v], others[r][v]);
  }
  for (; depth > 0; --depth) {
    add(sums);
    if (ahead_step) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;
  }
#endif
}

// sums[r][n] += row r of a times row n of b, lane by lane, over `width` columns. b has `rows` rows.
template <int R, int N, class T>
RNNCELLS_INLINE void accumulate_rows(Vec (&sums)[R][N], Rows a, RowsOf<T> b, Index rows, Index width) {
  const T* weights[N];
  RNNCELLS_UNROLL
  for (int n = 0; n < N; ++n) weights[n] = b.at(std::min<Index>(n, rows - 1));
  auto add = [&](Vec(&to)[R][N], Index word, auto... count) __attribute__((always_inline)) {
    RNNCELLS_UNROLL
    for (int n = 0; n < N; ++n)
      RNNCELLS_UNROLL
      for (int r = 0; r < R; ++r)
        to[r][n] = multiply_add(to[r][n], load(a.at(r, word), words_in(count)...),
                                load_words(weights[n] + word * kGroup, count...));
  };
  const Index whole = width / (kLanes * kGroup) * kLanes;
  Index word = 0;
#if defined(__aarch64__)
  if constexpr (R * N <= 8) {  // too few sums to hide an FMA's latency
    Vec others[R][N] = {};
    for (; word + kLanes < whole; word += 2 * kLanes) add(sums, word), add(others, word + kLanes);
    RNNCELLS_UNROLL
    for (int i = 0; i < R * N; ++i) sums[i / N][i % N] = add_sums(sums[i / N][i % N], others[i / N][i % N]);
  }
#else
  if constexpr (R == 1) {  // memory is the limit, and it is read fastest in long runs
    constexpr Index kRun = kRegisters / 4;
    for (; word + kRun * kLanes <= whole; word += kRun * kLanes) {
      Vec factors[kRun];
      RNNCELLS_UNROLL
      for (Index i = 0; i < kRun; ++i) factors[i] = load(a.at(0, word + i * kLanes));
      RNNCELLS_UNROLL
      for (int n = 0; n < N; ++n) {
        RNNCELLS_UNROLL
        for (Index i = 0; i < kRun; ++i) sums[0][n] = multiply_add(sums[0][n], factors[i], load_words(weights[n] + (word + i * kLanes) * kGroup));
        asm volatile("" ::: "memory");
      }
    }
  }
#endif
  for (; word < whole; word += kLanes) add(sums, word);
  if (whole * kGroup < width) add(sums, whole, width - whole * kGroup);
}

// Some columns of a buffer, wherever that stands at this step.
struct Place {
  const Rows* buffer;
  Index first;
  RNNCELLS_INLINE Rows rows() const { return buffer->from(first); }
};

// Some words of one factor.
struct Term {
  Place words;
  Index depth, factor;
};

// targets = sources + the sum over terms of factors times packed weights.
struct ProductTile {
  const Term *terms, *end;
  const Real* weights;             // [all depths, V * kLanes]
  const Place *sources, *targets;  // [V]
  const char* ahead;               // the weights that will be needed next
  Index ahead_step;
  Index end_row;  // tiles follow each other down to it

  template <int R, int V>
  static void run(ProductTile& tile, Index row) {
    const char* ahead = tile.ahead;
    do {
      Vec sums[R][V];
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) {
        const Rows source = tile.sources[v].rows();
        RNNCELLS_UNROLL
        for (int r = 0; r < R; ++r) sums[r][v] = load(source.at(row + r));
      }
      const Real* weights = tile.weights;
      for (const Term* term = tile.terms; term < tile.end; ++term) {
        const Rows factor = term->words.rows();
        accumulate(sums, factor.at(row), factor.stride, 1, weights, V * kLanes, term->depth, ahead, tile.ahead_step);
        weights += term->depth * V * kLanes;
      }
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) {
        const Rows target = tile.targets[v].rows();
        RNNCELLS_UNROLL
        for (int r = 0; r < R; ++r) store(target.at(row + r), sums[r][v]);
      }
    } while ((row += R) < tile.end_row);
    tile.ahead = ahead;
  }
};

// target += factor * weights, over `depth` rows of weights that are read in place.
struct UnpackedTile {
  Rows factor, weights, target;
  Index depth;

  template <int R, int V>
  static void run(UnpackedTile& tile, Index row) {
    const Rows target = tile.target, weights = tile.weights;
    Vec sums[R][V];
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r)
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = load(target.at(row + r, v * kLanes));
    const char* ahead = reinterpret_cast<const char*>(weights.data) + 3 * kLineBytes;  // for the tiles to the right
    accumulate(sums, tile.factor.at(row), tile.factor.stride, 1, weights.data, weights.stride, tile.depth, ahead,
               row ? 0 : weights.stride * sizeof(Real));
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r)
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) store(target.at(row + r, v * kLanes), sums[r][v]);
  }
};

// target += left' * right, over `depth` rows of both.
struct OuterTile {
  Rows left, right, target;
  Index depth;
  Index last_lanes;  // of the target's last vector

  template <int R, int V>
  static void run(OuterTile& tile, Index row) {
    const Rows target = tile.target;
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r)
      RNNCELLS_UNROLL
      for (int v = 0; v < V; ++v) __builtin_prefetch(target.at(row + r, v * kLanes), 1, 2);
    Vec sums[R][V] = {};
    const char* none = nullptr;
    accumulate(sums, tile.left.data + row, 1, tile.left.stride, tile.right.data, tile.right.stride, tile.depth, none, 0);
    const Index lanes = tile.last_lanes;
    RNNCELLS_UNROLL
    for (int r = 0; r < R; ++r) {
      Real* to = target.at(row + r);
      RNNCELLS_UNROLL
      for (int v = 0; v < V - 1; ++v, to += kLanes) store(to, load(to) + sums[r][v]);
      store(to, load(to, lanes) + sums[r][V - 1], lanes);
    }
  }
};

template <class Tile, std::size_t... I>
constexpr auto tile_table(std::index_sequence<I...>) {
  constexpr auto rows = [](int i) { return std::min(i % kMostRows + 1, most_rows(i / kMostRows + 1)); };
  return std::array{&Tile::template run<rows(I), I / kMostRows + 1>...};
}

// Runs the tile that is `rows` by `vectors`, from row `row` on.
template <class Tile>
RNNCELLS_INLINE void run_tile(Tile& tile, Index row, Index rows, Index vectors) {
  static constexpr auto table = tile_table<Tile>(std::make_index_sequence<kMostRows * kMostVectors>());
  table[(vectors - 1) * kMostRows + rows - 1](tile, row);
}

// Divides `total` into the fewest nearly equal parts of at most `most`.
struct Parts {
  Index count, size, larger;  // the first `larger` parts have size + 1

  Parts() = default;
  Parts(Index total, Index most)
      : count(ceil_div(total, most)), size(total / std::max<Index>(count, 1)), larger(total - size * count) {}
  Index begin(Index i) const { return i * size + std::min(i, larger); }
  Index length(Index i) const { return size + (i < larger); }
};

// The tile width for products of this many rows: all rows in one pass over the weights if they fit.
constexpr Index tile_vectors(Index rows) {
#if defined(RNNCELLS_BY_LANE)
  return 4;  // a narrower tile would be hardly any taller
#endif
  return rows <= most_rows(4) ? 4 : rows <= most_rows(3) || kRegisters > 16 ? 3 : 2;
}

// The tile width that multiplies `rows` by `vectors` soonest. A step of a tile waits for its multiply-adds,
// for its loads, or for the last step's sums; each costs two units a cycle. A small tile also stalls more.
inline Index best_vectors(Index rows, Index vectors) {
  auto cost = [&](Index most) {
    const Parts panels(vectors, most), tiles(rows, most_rows(panels.length(0)));
    Index sum = 0;
    for (const auto& [v, across] : {std::pair{panels.size + 1, panels.larger}, {panels.size, panels.count - panels.larger}})
      for (const auto& [r, down] : {std::pair{tiles.size + 1, tiles.larger}, {tiles.size, tiles.count - tiles.larger}})
        sum += across * down * (std::max({r * v, r + v, Index{r * v < 8 && 2 * r * v + v < kRegisters ? 4 : 9}}) + 1);
    return sum;
  };
  Index best = tile_vectors(rows);
  for (Index most = 2; most <= kMostVectors && vectors > 1; ++most)
    if (cost(most) < cost(best)) best = most;
  return best;
}

}  // namespace
}  // namespace rnncells
