// Products with weights that stay on chip. The weights are the 16 rows of an mma, and batch rows
// its 8 columns.
//
// An mma may sum the depth in any order, if both sides use the same one. So a lane takes 16
// adjacent bytes of a chunk from each side, and feeds two mmas with them.
#pragma once

#include "team.cuh"

// A chunk of the weights of a thread's two units: the first operands of two mmas, or without
// tensor cores a piece for each unit.
struct Fragment {
  Piece a, b;

  DEVICE static Fragment of_units(Piece a, Piece b) {
    if (!TENSOR_CORES) return {a, b};
    const unsigned *x = a.words, *y = b.words;
    return {{{x[0], y[0], x[1], y[1]}}, {{x[2], y[2], x[3], y[3]}}};
  }
};

// A thread's share of a block of WIDTH results by DEPTH operands, zero outside the block. The
// first IN_REGISTERS chunks are in registers, and the others in shared memory from OFFSET on.
template <int WIDTH, int DEPTH, int IN_REGISTERS, int OFFSET>
class Weights {
 public:
  static constexpr int CHUNKS = (DEPTH + SPLIT * CHUNK - 1) / (SPLIT * CHUNK);

  // Strides are in elements. BY_WORDS says that 16-bit operands come in aligned pairs.
  template <int RESULT_STRIDE, int OPERAND_STRIDE, bool BY_WORDS>
  DEVICE void load(const Stored* corner) {
    auto piece = [corner](int result, int i) {
      const int first = own_chunk(i) * CHUNK + lane() % 4 * (CHUNK / 4);
      result = WIDTH == 1 ? 0 : result;  // every thread gets a result of width 1
      const Stored* at = corner + Index(result) * RESULT_STRIDE + Index(first) * OPERAND_STRIDE;
      return gather<OPERAND_STRIDE, BY_WORDS>(at, has<WIDTH>(result), first);
    };
    auto fragment = [&](int i) {
      return Fragment::of_units(piece(unit(), i), piece(unit() + 1, i));
    };
#pragma unroll
    for (int i = 0; i < IN_REGISTERS; ++i) held[i] = fragment(i);
#pragma unroll 1
    for (int i = IN_REGISTERS; i < CHUNKS; ++i) {
      const Fragment x = fragment(i);
      write(shared(i, 0), x.a);
      write(shared(i, 1), x.b);
    }
  }

  DEVICE Fragment operator[](int i) const {
    if (i < IN_REGISTERS) return held[i];
    return {read(shared(i, 0)), read(shared(i, 1))};
  }

 private:
  // Loads word by word: a 16-byte load would pin them to adjacent registers, and cost moves at every step.
  template <int STRIDE, bool BY_WORDS>
  DEVICE static Piece gather(const Stored* at, bool wanted, int first) {
    Piece x = {};
#pragma unroll
    for (int k = 0; k < CHUNK / 4; k += BY_WORDS ? 2 : 1) {
      const bool inside = wanted && (DEPTH == CHUNKS * SPLIT * CHUNK || first + k < DEPTH);
      if (BY_WORDS) {
        x.words[k / 2] = inside ? read(reinterpret_cast<const unsigned*>(at + k)) : 0;
      } else {
        x.elements[k] = inside ? read(at + Index(k) * STRIDE) : Stored(0);
      }
      if (FORMAT == TF32) x.elements[k] = round_to_tf32(x.elements[k]);
    }
    return x;
  }

  // Only the thread that wrote a piece reads it.
  DEVICE static Piece* shared(int i, int which) {
    Piece* pieces = reinterpret_cast<Piece*>(shared_memory() + OFFSET);
    return pieces + thread_index() + (2 * (i - IN_REGISTERS) + which) * THREADS;
  }

  Fragment held[IN_REGISTERS ? IN_REGISTERS : 1];
};

// The sums of one pass on tensor cores. Column 2q + e of the mma is row q of group e.
struct TensorSums {
  struct Operand {
    Piece piece;

    template <int OFFSET>
    DEVICE void load(const Team& team, int i, int first_row) {
      piece = team.factor<OFFSET>(i, first_row);
    }
  };

  float c[4] = {};

  DEVICE void add(const Fragment& w, const Operand& x) {
    mma(w.a.words, {x.piece.words[0], x.piece.words[1]});
    mma(w.b.words, {x.piece.words[2], x.piece.words[3]});
  }

  DEVICE void mma(const unsigned (&a)[4], const unsigned (&b)[2]) {
    if (FORMAT == HALF) mma_half(c, a, b);
    if (FORMAT == BFLOAT) mma_bfloat(c, a, b);
    if (FORMAT == TF32) mma_tf32(c, a, b);
  }

  DEVICE Pair of_group(int e) const { return {c[e], c[2 + e]}; }
};

// The sums of one pass in full precision, without tensor cores. A lane sums its quarter of the depth for all four rows.
struct ExactSums {
  struct Operand {
    Piece rows[4];

    template <int OFFSET>
    DEVICE void load(const Team& team, int i, int first_row) {
#pragma unroll
      for (int r = 0; r < 4; ++r) rows[r] = team.factor<OFFSET>(i, first_row + r);
    }
  };

  Pair rows[4] = {};

  DEVICE void add(const Fragment& w, const Operand& x) {
#pragma unroll
    for (int k = 0; k < CHUNK / 4; ++k) {
      const Pair weight = {widen(w.a.elements[k]), widen(w.b.elements[k])};
#pragma unroll
      for (int r = 0; r < 4; ++r) rows[r] = rows[r] + weight * widen(x.rows[r].elements[k]);
    }
  }

  DEVICE Pair of_group(int) const {
    return trade(trade(rows[0], rows[2], 2), trade(rows[1], rows[3], 2), 1);
  }

  // Sums over two lanes `mask` apart: the lower gets the total of `low`, the higher that of `high`.
  DEVICE static Pair trade(Pair low, Pair high, int mask) {
    const bool is_higher = lane() & mask;
    return select(is_higher, high, low) + shuffle_xor(select(is_higher, low, high), mask);
  }
};

using Sums = Either<TENSOR_CORES, TensorSums, ExactSums>::Type;

template <class W>
struct Term {
  Sums& sums;
  const W& weights;
};

template <class W>
DEVICE Term<W> term(Sums& sums, const W& weights) { return {sums, weights}; }

// Multiplies the factor at OFFSET on the board by each term's weights, of at most WIDTH results.
template <int WIDTH, int DEPTH, int OFFSET, class... W>
DEVICE void multiply(const Team& team, int first_row, Term<W>... terms) {
  constexpr int ALL_CHUNKS = (DEPTH + CHUNK - 1) / CHUNK;
  if (WIDTH <= 16 * (TILES - 1) && 16 * tile() >= WIDTH) return;
#pragma unroll
  for (int i = 0; i * SPLIT < ALL_CHUNKS; ++i) {
    Sums::Operand x = {};
    if ((i + 1) * SPLIT <= ALL_CHUNKS || own_chunk(i) < ALL_CHUNKS) {
      x.load<OFFSET>(team, i, first_row);
    }
    (terms.sums.add(terms.weights[i], x), ...);
  }
}

// Takes a dot's sums to the threads that hold its rows. Between warps they go through shared
// memory, as [SLOT][the warp's share of the depth][thread], and are added in a fixed order.
template <int SLOT>
class Result {
 public:
  template <class... S>
  DEVICE void deliver(const Team& team, int first_row, const S&... sums) {
    Joined<Real>* to = team.sums_out + first_row * (GROUP_THREADS / 4) + SLOT * SPLIT * SHARE;
#pragma unroll
    for (int e = 0; e < PASS_ROWS / 4; ++e) {
      own = (sums.of_group(e) + ...);
      if (!SINGLE_BLOCK) write(to + e * GROUP_THREADS, Joined<Real>{own.a, own.b});
    }
  }

  // This thread's finished pair, after all passes.
  DEVICE Pair collect(const Team& team) const { return SINGLE_BLOCK ? own : total<0, SPLIT>(team); }

 private:
  static constexpr int SHARE = GROUPS * GROUP_THREADS;

  // A tree, which has fewer additions in a row than a chain.
  template <int FIRST, int COUNT>
  DEVICE static Pair total(const Team& team) {
    if constexpr (COUNT == 1) return widen(read(team.sums_in + (SLOT * SPLIT + FIRST) * SHARE));
    else return total<FIRST, COUNT / 2>(team) + total<FIRST + COUNT / 2, COUNT / 2>(team);
  }

  Pair own;
};
