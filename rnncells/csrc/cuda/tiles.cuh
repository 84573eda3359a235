// Which thread holds what, and its loads and stores.
//
// A team takes a few batch rows of one direction through time. Values are cut into tiles of 16
// units (columns), and rows into groups of 4. A warp holds one tile of one group, and a lane two
// units of one row, as an mma leaves them. So one thread has all gates of a unit.
//
//                 a block holds   a product's depth is divided among
//   single block  all tiles       no warps: a tile has one, and the team one group
//   cluster       two tiles       the 4 warps of a tile
//   cooperative   one tile        the 8 warps of a tile
#pragma once

#include "values.cuh"

constexpr bool SINGLE_BLOCK = !CLUSTER && !COOPERATIVE;
constexpr int BLOCK_TILES = TILES / BLOCKS;  // BLOCKS make a team
constexpr int THREADS = 32 * BLOCK_TILES * SPLIT;  // SPLIT warps share a tile's products

DEVICE int lane() { return thread_index() % 32; }
DEVICE int warp() { return thread_index() / 32; }
DEVICE int tile() {
  return SINGLE_BLOCK ? warp() : block_index() % BLOCKS * BLOCK_TILES + warp() % BLOCK_TILES;
}
DEVICE int group() { return SINGLE_BLOCK ? 0 : warp() / BLOCK_TILES; }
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

// A row of a buffer. One that exists has memory, and one that is valid moves the state on. Loads need
// no test: the token is 0 if the row does not exist, and no result of an invalid row is kept.
struct Place {
  unsigned token;
  bool exists, valid;

  template <class T>
  DEVICE T* in(T* buffer, unsigned stride) const { return buffer + size_t(token) * stride; }
};

// The functions below take the address that this thread's first unit would have in a row. This is
// the way from there to its k-th unit, or to the row's first if the row is too narrow.
template <int WIDTH>
DEVICE int readable(int k) { return WIDTH > 1 && has<WIDTH>(unit() + k) ? k : -unit(); }

template <int WIDTH, class T>
DEVICE void load(Joined<T>& x, const T* own) {
  x = read(reinterpret_cast<const Joined<T>*>(own + readable<WIDTH>(0)));
}

template <int WIDTH, class T>
DEVICE void load(Apart<T>& x, const T* own) {
  x = {read(own + readable<WIDTH>(0)), read(own + readable<WIDTH>(1))};
}

template <int WIDTH, class Form, class T>
DEVICE Pair load_now(const T* own) {
  Form x;
  load<WIDTH>(x, own);
  return widen(x);
}

template <int WIDTH, class T>
DEVICE void prefetch(const T* own) { prefetch_l2(own + readable<WIDTH>(0)); }

template <int WIDTH, class T>
DEVICE void put(T* own, Joined<T> x, bool exists) {
  if (exists && has<WIDTH>(unit())) write(reinterpret_cast<Joined<T>*>(own), x);
}

template <int WIDTH, class T>
DEVICE void put(T* own, Apart<T> x, bool exists) {
  if (exists && has<WIDTH>(unit())) write(own, x.a);
  if (exists && has<WIDTH>(unit() + 1)) write(own + 1, x.b);
}

template <int WIDTH, class Form, class T>
DEVICE void store(T* own, Pair x, bool exists) {
  Form y;
  narrow(y, x);
  put<WIDTH>(own, y, exists);
}
