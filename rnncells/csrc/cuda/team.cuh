// How a team's threads exchange the factors of products and the partial sums of rows.
//
// They write to a common buffer (the board), pass a barrier (a meeting), and read. Steps alternate
// between two boards, so a board is rewritten only after the next step's meeting, when every thread
// has read it.
//
//                 the board is                      a meeting ends when
//   single block  in shared memory                  all warps are at a barrier
//   cluster       copied into each block's shared   a block's mbarrier has counted all the bytes
//   cooperative   in L2                             a counter in L2 has counted all the blocks
//
// In a cluster every tile sends its part of every value, as zeros if the value is too narrow. So
// no block gets two meetings ahead of another, and two mbarriers can take turns.
#pragma once

#include "tiles.cuh"

constexpr int ROWS = 4 * GROUPS;    // the most that a team takes
constexpr int COUNTER_BYTES = 128;  // a cache line of its own

constexpr bool TENSOR_CORES = FORMAT != SINGLE && FORMAT != DOUBLE;
constexpr int PASS_ROWS = TENSOR_CORES && !SINGLE_BLOCK ? 8 : 4;  // multiplied at a time

// Shared memory holds the two boards, the two mbarriers, the warps' sums and then weights.
constexpr int MBARRIERS_AT = COOPERATIVE ? 0 : 2 * BOARD_BYTES;
constexpr int SUMS_AT = MBARRIERS_AT + 16 * CLUSTER;
constexpr int GROUP_THREADS = THREADS / SPLIT;

// A factor lies on the board as [chunk][row][64 bytes], zero past its width.
constexpr int CHUNK = 64 / sizeof(Stored);

// Rows 4 to 7 of a pass swap in pairs, so that rows that are read together are in different banks.
DEVICE int board_row(int row) { return PASS_ROWS == 8 ? row ^ row / 4 % 2 : row; }

// The row of a pass that this lane gives to an mma, whose column 2q + e is row q of group e.
DEVICE int operand_row() { return TENSOR_CORES ? (lane() / 4 % 2 * 4 + lane() / 8) % PASS_ROWS : 0; }

// This warp's i-th chunk of a product's depth.
DEVICE int own_chunk(int i) { return i * SPLIT + group(); }

// A lane's quarter of one row of a chunk.
union alignas(16) Piece {
  unsigned words[4];
  Stored elements[CHUNK / 4];
  Joined<Stored> pairs[CHUNK / 8];
};

// Sums over the lanes that hold one row. They all get exactly the same result.
DEVICE Real sum_over_tile(Real x) {
#pragma unroll
  for (int mask = 4; mask < 32; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// Only warps that have rows may publish and read sums. All warps arrive, wait and multiply.
class Team {
 public:
  // A cooperative team's workspace is its counter and its two boards, all zero.
  DEVICE Team(char* workspace, int rows) : used_rows(rows) {
    with_rows = SINGLE_BLOCK || is_any_in_warp(4 * group() < rows);
    boards = held(COOPERATIVE ? workspace + COUNTER_BYTES : shared_memory());
    const int own = (unit() / CHUNK * ROWS + board_row(team_row())) * 64 + unit() % CHUNK * sizeof(Stored);
    outbox = held(boards + (CLUSTER ? own & -16 : own));
    inbox = held(boards + (own_chunk(0) * ROWS + board_row(operand_row())) * 64 + lane() % 4 * 16);
    Joined<Real>* sums = reinterpret_cast<Joined<Real>*>(shared_memory() + SUMS_AT);
    sums_out = held_shared(sums + group() * GROUPS * GROUP_THREADS + thread_index() % GROUP_THREADS);
    sums_in = held_shared(sums + thread_index());
    if (!COOPERATIVE) clear_boards();
  }

  // No block may end while another could still send to it.
  DEVICE void leave() const {
    if (CLUSTER) sync_cluster();
  }

  DEVICE int rows() const { return SINGLE_BLOCK ? ROWS : used_rows; }
  DEVICE bool has_rows() const { return with_rows; }
  DEVICE void turn_board() { turn = BOARD_BYTES - turn; }

  template <int WIDTH, int OFFSET>
  DEVICE void publish_factor(Pair x) const {
    x = masked<WIDTH>(x);
    Piece own;
    narrow(own.pairs[0], {as_operand(x.a), as_operand(x.b)});
    if (CLUSTER) {  // the lanes that share a piece gather it, and each sends it to other blocks
      constexpr int LANES = CHUNK / 8, WORDS = 4 / LANES;
      Piece piece;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        piece.words[k] = shuffle(own.words[k % WORDS], (lane() & ~(4 * LANES - 4)) + k / WORDS * 4);
      }
      broadcast<LANES, OFFSET>(outbox + turn, piece.words);
    } else if (has<WIDTH>(unit())) {
      write(reinterpret_cast<Joined<Stored>*>(outbox + turn + OFFSET), own.pairs[0]);
    }
  }

  // This lane's piece of the factor, in this warp's i-th chunk, `row` rows after its own.
  template <int OFFSET>
  DEVICE Piece factor(int i, int row) const {
    const Piece* at = reinterpret_cast<Piece*>(inbox + unsigned(turn + row * 64) + OFFSET);
    at += i * SPLIT * ROWS * 4;
    if (!COOPERATIVE) return read(at);
    Piece x;
    read_l2(x.words, at);
    return x;
  }

  template <int WIDTH, int OFFSET>
  DEVICE void publish_part(Pair x) const {
    x = masked<WIDTH>(x);
    const Real sum = sum_over_tile(x.a + x.b);
    if (CLUSTER) broadcast<8, OFFSET>(reinterpret_cast<char*>(part<0>(tile())), sum);
    if (!CLUSTER && lane() < 4) write(part<OFFSET>(tile()), sum);
  }

  template <int OFFSET>
  DEVICE Pair row_sum() const {
    Real sum = 0;
#pragma unroll
    for (int first = 0; first < TILES; first += 8) {
      const Real* at = part<OFFSET>(lane() / 4) + first * ROWS;
      if (first + lane() / 4 < TILES) sum += COOPERATIVE ? read_l2(at) : read(at);
    }
    return sum_over_tile(sum);
  }

  // A meeting is split into arrive and wait, so that independent work can run between them. A
  // single block does that work after its barrier, in the gaps between its mmas.
  template <int FACTORS, int SUMS>
  DEVICE void arrive() const {
    constexpr int ROW_BYTES = TILES * (FACTORS * 16 * sizeof(Stored) + SUMS * sizeof(Real));
    if (!CLUSTER) sync_block();  // so a release covers the whole block's writes
    if (CLUSTER && is_signaller()) expect_bytes(mbarrier(), rows() * ROW_BYTES);
    if (COOPERATIVE && is_signaller()) increment_release(counter());
  }

  // False, for the whole block, if it gave up. It must then publish and arrive no more, so that
  // the team's other blocks read nothing wrong, and give up in turn.
  DEVICE bool wait() {
    if (SINGLE_BLOCK) return true;
    const bool is_late = is_signaller() && !poll();
    ++meetings;
    return !sync_block_any(is_late);
  }

  // Calls `multiply` with the first row of each pass. Its sums can then be collected.
  template <class F>
  DEVICE void in_passes(F multiply) const {
    int row = 0;
#pragma unroll 1
    do multiply(row); while ((row += PASS_ROWS) < rows());
    if (!SINGLE_BLOCK) sync_block();
  }

  // Where this thread puts its warp's sums, and finds those for its rows: see Result.
  Joined<Real>*sums_out, *sums_in;

 private:
  // The thread that signals for its block. The last warp rarely has rows, so nothing delays it.
  DEVICE static bool is_signaller() { return thread_index() == THREADS - 32; }
  DEVICE static char* held(char* p) { return COOPERATIVE ? held_global(p) : held_shared(p); }
  DEVICE unsigned* counter() const { return reinterpret_cast<unsigned*>(boards - COUNTER_BYTES); }
  DEVICE char* mbarrier() const { return boards + meetings % 2 * 8 + MBARRIERS_AT; }

  DEVICE bool have_all_arrived() const {
    if (CLUSTER) return has_phase_ended(mbarrier(), meetings / 2 % 2);
    return int(read_acquire(counter()) - (meetings + 1) * BLOCKS) >= 0;
  }

  DEVICE bool poll() const {
    if (CLUSTER && sleep_for_phase(mbarrier(), meetings / 2 % 2)) return true;
#pragma unroll 1
    for (unsigned polls = 0; polls < max_polls(); ++polls) {
      if (have_all_arrived()) return true;
    }
    return false;
  }

  DEVICE void clear_boards() const {
#pragma unroll 1
    for (int i = thread_index(); i < 2 * BOARD_BYTES / 16; i += THREADS) {
      write(reinterpret_cast<Piece*>(boards) + i, Piece{});
    }
    if (CLUSTER && thread_index() < 2) make_mbarrier(mbarrier() + 8 * thread_index());
    CLUSTER ? sync_cluster() : sync_block();
  }

  // Writes to every block of the cluster. So many lanes of a row hold `x`, and share the work.
  template <int LANES, int OFFSET, class T>
  DEVICE void broadcast(char* at, const T& x) const {
#pragma unroll
    for (int first = 0; first < BLOCKS; first += LANES) {
      const int block = first + lane() / 4 % LANES;
      if (first + LANES <= BLOCKS || block < BLOCKS) {
        send(in_block(at, block) + OFFSET, x, in_block(mbarrier(), block));
      }
    }
  }

  // The parts of a sum lie as [tile][row]. The constant is added last, to be an immediate offset.
  template <int OFFSET>
  DEVICE Real* part(int of_tile) const {
    const unsigned bytes = turn + (of_tile * ROWS + team_row()) * sizeof(Real);
    return reinterpret_cast<Real*>(boards + bytes + OFFSET);
  }

  char *boards, *outbox, *inbox;  // the last two are this thread's places in a factor at offset 0
  int used_rows;
  bool with_rows;
  unsigned turn = 0, meetings = 0;  // the count may wrap
};
