// Which thread holds what, and its loads and stores.
//
// A team takes a few batch rows of one direction through time. Values are cut into tiles of 16
// units (columns), and rows into groups of 4. A warp holds one tile of one group, and a lane two
// units of one row, as an mma leaves them. So one thread has all gates of a unit.
//
//                 a team is          a warp holds        a product's depth is
//   single block  a block            a tile of 4 rows    not divided
//   cooperative   a block per tile   a group of rows     divided among the block's warps
#pragma once

#include "values.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int BLOCKS = COOPERATIVE ? TILES : 1;  // of a team
constexpr int SPLIT = COOPERATIVE ? WARPS : 1;   // the warps that share a tile's products

DEVICE int lane() { return thread_index() % 32; }
DEVICE int warp() { return thread_index() / 32; }
DEVICE int tile() { return COOPERATIVE ? block_index() % TILES : warp(); }
DEVICE int group() { return COOPERATIVE ? warp() : 0; }
DEVICE int unit() { return 16 * tile() + lane() / 4 * 2; }  // the first of this thread's two
DEVICE int team_row() { return 4 * group() + lane() % 4; }

// Whether `unit` is inside a value of this width. It folds to true if the value fills all tiles.
template <int WIDTH>
DEVICE bool has(int unit) { return WIDTH == 16 * TILES || unit < WIDTH; }

// Zeroes the units past the width, which may hold anything, even NaN.
template <int WIDTH>
DEVICE Pair masked(Pair x) {
  return {has<WIDTH>(unit()) ? x.a : 0, has<WIDTH>(unit() + 1) ? x.b : 0};
}

// A row of a buffer. One that exists has memory, and one that is valid is not padding. Loads need
// no test: the token is 0 if the row does not exist, and no result of an invalid row is kept.
struct Place {
  Index token;
  bool exists, valid;

  DEVICE Place(Index token, bool exists, bool valid)
      : token(exists ? token : 0), exists(exists), valid(exists && valid) {}
};

template <int WIDTH>
DEVICE int readable(int unit) { return WIDTH > 1 && has<WIDTH>(unit) ? unit : 0; }

template <int WIDTH, class T>
DEVICE void load(Joined<T>& x, const T* row) {
  x = read(reinterpret_cast<const Joined<T>*>(row + readable<WIDTH>(unit())));
}

template <int WIDTH, class T>
DEVICE void load(Apart<T>& x, const T* row) {
  x = {read(row + readable<WIDTH>(unit())), read(row + readable<WIDTH>(unit() + 1))};
}

template <int WIDTH, class Form, class T>
DEVICE Pair load_now(const T* row) {
  Form x;
  load<WIDTH>(x, row);
  return widen(x);
}

template <int WIDTH, class T>
DEVICE void prefetch(const T* row) { prefetch_l2(row + readable<WIDTH>(unit())); }

template <int WIDTH, class T>
DEVICE void put(T* row, Joined<T> x, bool exists) {
  if (exists && has<WIDTH>(unit())) write(reinterpret_cast<Joined<T>*>(row + unit()), x);
}

template <int WIDTH, class T>
DEVICE void put(T* row, Apart<T> x, bool exists) {
  if (exists && has<WIDTH>(unit())) write(row + unit(), x.a);
  if (exists && has<WIDTH>(unit() + 1)) write(row + unit() + 1, x.b);
}

template <int WIDTH, class Form, class T>
DEVICE void store(T* row, Pair x, bool exists) {
  Form y;
  narrow(y, x);
  put<WIDTH>(row, y, exists);
}
