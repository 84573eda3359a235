// How a team's threads exchange the factors of products and the partial sums of rows.
//
// They write to a common buffer (the board), pass a barrier (a meeting), and read. The board is in
// shared memory for a single block, and in L2 otherwise. Steps alternate between two boards, so a
// board is rewritten only after the next step's barrier, when every thread has read it.
#pragma once

#include "tiles.cuh"

constexpr int ROWS = 4 * GROUPS;    // the most that a team takes
constexpr int COUNTER_BYTES = 128;  // a cache line of its own

// A factor lies on the board as [chunk][row][64 bytes], zero past its width.
constexpr int CHUNK = 64 / sizeof(Stored);

// This warp's i-th chunk of a product's depth.
DEVICE int own_chunk(int i) { return i * SPLIT + group(); }

// A lane's quarter of one row of a chunk.
union alignas(16) Piece {
  unsigned words[4];
  Stored elements[CHUNK / 4];
};

// Sums over the lanes that hold one row. They all get exactly the same result.
DEVICE Real sum_over_tile(Real x) {
#pragma unroll
  for (int mask = 4; mask < 32; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

class Team {
 public:
  // A cooperative team's workspace is its counter and its two boards, all zero.
  DEVICE Team(char* workspace, int rows) : workspace(workspace), used_rows(rows) {
    if (COOPERATIVE) return;
    for (int i = thread_index(); i < 2 * BOARD_BYTES / 16; i += THREADS) {
      write(reinterpret_cast<Piece*>(shared_memory()) + i, Piece{});
    }
    sync_block();
  }

  DEVICE int rows() const { return COOPERATIVE ? used_rows : ROWS; }
  DEVICE bool has_row() const { return !COOPERATIVE || team_row() < rows(); }
  DEVICE void turn_board() { turn = BOARD_BYTES - turn; }

  template <int WIDTH, int OFFSET>
  DEVICE void publish_factor(Pair x) const {
    x = masked<WIDTH>(x);
    Joined<Stored> y;
    narrow(y, {as_operand(x.a), as_operand(x.b)});
    const int at = (unit() / CHUNK * ROWS + team_row()) * 64 + unit() % CHUNK * sizeof(Stored);
    if (has_row() && has<WIDTH>(unit())) write(board<Joined<Stored>, OFFSET>(at), y);
  }

  // This lane's piece of a row of the factor, in this warp's i-th chunk.
  template <int OFFSET>
  DEVICE Piece factor(int i, int row) const {
    const Piece* at = board<Piece, OFFSET>((own_chunk(0) * ROWS + row) * 64 + lane() % 4 * 16);
    at += i * SPLIT * ROWS * 4;
    if (!COOPERATIVE) return read(at);
    Piece x;
    read_l2(x.words, at);
    return x;
  }

  // The parts of a sum lie as [tile][row].
  template <int WIDTH, int OFFSET>
  DEVICE void publish_part(Pair x) const {
    x = masked<WIDTH>(x);
    const Real part = sum_over_tile(x.a + x.b);
    if (has_row() && lane() < 4) write(board<Real, OFFSET>() + tile() * ROWS + team_row(), part);
  }

  template <int OFFSET>
  DEVICE Pair row_sum() const {
    Real sum = 0;
#pragma unroll
    for (int first = 0; first < TILES; first += 8) {
      const Real* at = board<Real, OFFSET>() + (lane() / 4 * ROWS + team_row()) + first * ROWS;
      if (has_row() && first + lane() / 4 < TILES) sum += COOPERATIVE ? read_l2(at) : read(at);
    }
    return sum_over_tile(sum);
  }

  // The barrier is split into arrive and wait, so that independent work can run between them.
  DEVICE void arrive() {
    if (!COOPERATIVE) return;
    sync_block();  // so the release covers the whole block's writes
    expected += BLOCKS;
    if (is_signaller()) increment_release(counter());
  }

  // False, for the whole block, if it gave up. It must then publish and arrive no more, so that
  // the team's other blocks read nothing wrong, and give up in turn.
  DEVICE bool wait() const {
    if (!COOPERATIVE) return sync_block(), true;
    bool is_late = is_signaller();
    for (unsigned polls = 0; is_late && polls < max_polls(); ++polls) {
      is_late = int(read_acquire(counter()) - expected) < 0;
    }
    return !sync_block_any(is_late);
  }

 private:
  // The thread that signals for its block. The last warp rarely has rows, so no loads delay its release.
  DEVICE static bool is_signaller() { return thread_index() == THREADS - 32; }
  DEVICE unsigned* counter() const { return reinterpret_cast<unsigned*>(workspace); }

  // The constant is added last, so that it becomes the instruction's immediate offset.
  template <class T, int OFFSET>
  DEVICE T* board(int bytes = 0) const {
    char* boards = COOPERATIVE ? workspace + COUNTER_BYTES : shared_memory();
    return reinterpret_cast<T*>(boards + (turn + bytes) + OFFSET);
  }

  char* workspace;
  int used_rows, turn = 0;
  unsigned expected = 0;  // arrivals so far; it may wrap
};
