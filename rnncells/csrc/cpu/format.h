// How tensors hold their numbers, and how products multiply. All else is done in Real.
//
// A product works on words: each Real-sized lane holds kGroup neighbouring terms of one sum. So two
// bfloat16 or four int8 weights are packed, transposed and tiled just as one float is.
#pragma once

#include "simd.h"

#if defined(RNNCELLS_TAKES_HALVES)
#include "halves.h"
#endif

namespace rnncells {
namespace {

#if defined(__aarch64__)
// sdot and bfdot are written as assembly, which this lets the assembler take. A compiler flag would also
// let newer instructions into library functions that the linker shares with the other formats.
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define RNNCELLS_EXTENSION
#else
#define RNNCELLS_EXTENSION ".arch armv8.6-a\n"
#endif

// The first `count` bytes, and zeros after them. NEON has no masked load, so this joins loads that overlap.
RNNCELLS_INLINE Vec load_bytes(const void* from, Index count) {
  auto at = [&](Index offset, auto item) __attribute__((always_inline)) {
    std::memcpy(&item, static_cast<const char*>(from) + offset, sizeof item);
    return item;
  };
  auto ends = [&](auto item) __attribute__((always_inline)) {
    const Index last = count - sizeof item;
    return (Vec)uint64x2_t{at(0, item) | std::uint64_t{at(last, item)} << 8 * last, 0};
  };
  if (count == kVectorBytes) return at(0, Vec{});
  if (count > 8) return (Vec)uint64x2_t{at(0, std::uint64_t{}), at(count - 8, std::uint64_t{}) >> 8 * (16 - count)};
  return count >= 4 ? ends(std::uint32_t{}) : count >= 2 ? ends(std::uint16_t{}) : count ? ends(std::uint8_t{}) : Vec{};
}
#endif

#if defined(RNNCELLS_BFLOAT16)

enum class Stored : std::uint16_t {};
using Weight = Stored;

#if defined(__aarch64__)

// Rounds the lanes of a, and then of b.
RNNCELLS_INLINE uint16x8_t round_to_bfloat16(Vec a, Vec b) {
  uint16x8_t halves;
  asm(RNNCELLS_EXTENSION "bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(a));
  asm(RNNCELLS_EXTENSION "bfcvtn2 %0.8h, %1.4s" : "+w"(halves) : "w"(b));
  return halves;
}

RNNCELLS_INLINE Vec load(const Stored* from, Index count = kLanes) {
  const uint16x4_t halves = count == kLanes ? vld1_u16(reinterpret_cast<const std::uint16_t*>(from))
                                            : vget_low_u16((uint16x8_t)load_bytes(from, 2 * count));
  return (Vec)vshll_n_u16(halves, 16);
}
RNNCELLS_INLINE void store(Stored* to, Vec x, Index count = kLanes) {
  const uint16x8_t halves = round_to_bfloat16(x, x);
  if (count == kLanes) return vst1_u16(reinterpret_cast<std::uint16_t*>(to), vget_low_u16(halves));
  RNNCELLS_UNROLL
  for (Index i = 0; i < kLanes - 1; ++i)
    if (i < count) to[i] = Stored(halves[i]);
}

RNNCELLS_INLINE Vec load_words(const Weight* from, Index count = 2 * kLanes) { return load_bytes(from, 2 * count); }
RNNCELLS_INLINE Vec load_words(const Real* from, Index count = 2 * kLanes) {
  return (Vec)round_to_bfloat16(load(from, std::min(count, kLanes)), load(from + kLanes, std::max<Index>(count - kLanes, 0)));
}
RNNCELLS_INLINE Vec multiply_add(Vec sum, Vec factor, Vec weights) {
  asm(RNNCELLS_EXTENSION "bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(weights), "w"(factor));
  return sum;
}

// Interleaves two rows as bfloat16, so that each word holds one term of each.
RNNCELLS_INLINE Vec pair(Vec first, Vec second) {
  const uint16x8_t halves = round_to_bfloat16(first, second);
  return (Vec)vzip1q_u16(halves, vextq_u16(halves, halves, 4));
}

#else

RNNCELLS_INLINE Vec load(const Stored* from, Index count = kLanes) {
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1u << count) - 1, from)), 16);
}
RNNCELLS_INLINE void store(Stored* to, Vec x, Index count = kLanes) {
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)_mm512_cvtneps_pbh((__m512)x));
}

RNNCELLS_INLINE Vec load_words(const Weight* from, Index count = 2 * kLanes) {
  return (Vec)_mm512_maskz_loadu_epi16((Index{1} << count) - 1, from);
}
RNNCELLS_INLINE Vec load_words(const Real* from, Index count = 2 * kLanes) {
  const Vec second = load(from + kLanes, std::max<Index>(count - kLanes, 0));
  return (Vec)_mm512_cvtne2ps_pbh((__m512)second, (__m512)load(from, std::min(count, kLanes)));
}
RNNCELLS_INLINE Vec multiply_add(Vec sum, Vec factor, Vec weights) {
  return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)factor);
}

// Interleaves two rows as bfloat16, so that each word holds one term of each.
RNNCELLS_INLINE Vec pair(Vec first, Vec second) {
  const __m512i order = (__m512i)(kLaneNumbers * 0x10001 + (Integer(kLanes) << 16));
  return (Vec)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh((__m512)second, (__m512)first));
}

#endif

RNNCELLS_INLINE Vec add_sums(Vec a, Vec b) { return a + b; }

#elif defined(RNNCELLS_INT8)

using Stored = Real;
using Weight = std::int8_t;

#if defined(__aarch64__)

constexpr unsigned kWeightExcess = 0;

RNNCELLS_INLINE Vec load_words(const Weight* from, Index count = kVectorBytes) { return load_bytes(from, count); }

RNNCELLS_INLINE Vec multiply_add(Vec sum, Vec factor, Vec weights) {
#if defined(RNNCELLS_SDOT)
  asm(RNNCELLS_EXTENSION "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(factor));
  return sum;
#else
  const int8x16_t a = (int8x16_t)factor, b = (int8x16_t)weights;  // a is never -128, so two products fit in 16 bits
  return (Vec)vpadalq_s16((int32x4_t)sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

#elif defined(__AVX512VNNI__)

// The instruction needs one unsigned side, so weights are read as w + 128. Scaling subtracts the excess.
constexpr unsigned kWeightExcess = 128;

RNNCELLS_INLINE Vec load_words(const Weight* from, Index count = kVectorBytes) {
  Bits words{};
  if (count < kVectorBytes) words = (Bits)_mm512_maskz_loadu_epi8((std::uint64_t{1} << count) - 1, from);
  else std::memcpy(&words, from, kVectorBytes);
  return (Vec)(words ^ 0x80808080u);
}

RNNCELLS_INLINE Vec multiply_add(Vec sum, Vec factor, Vec weights) {
  return (Vec)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)factor);
}

#else

// Older byte products saturate, so words hold two numbers of 16 bits.
#define RNNCELLS_WIDENED
constexpr unsigned kWeightExcess = 0;
typedef std::int16_t Halves __attribute__((vector_size(kVectorBytes)));

RNNCELLS_INLINE Vec load_words(const Weight* from, Index count = 2 * kLanes) {
#if defined(__AVX512F__)
  return (Vec)_mm512_cvtepi8_epi16(_mm256_maskz_loadu_epi8((Index{1} << count) - 1, from));
#else
  typedef std::int8_t Bytes __attribute__((vector_size(2 * kLanes)));
  Bytes bytes{};
  if (count == 2 * kLanes) std::memcpy(&bytes, from, sizeof bytes);
  else std::memcpy(&bytes, from, count);
#if defined(__AVX2__)
  return (Vec)_mm256_cvtepi8_epi16((__m128i)bytes);  // GCC would convert it in halves
#else
  return (Vec) __builtin_convertvector(bytes, Halves);
#endif
#endif
}

RNNCELLS_INLINE Vec multiply_add(Vec sum, Vec factor, Vec weights) {
#if defined(__AVX512F__)
  const Bits pairs = (Bits)_mm512_madd_epi16((__m512i)factor, (__m512i)weights);
#elif defined(__AVX2__)
  const Bits pairs = (Bits)_mm256_madd_epi16((__m256i)factor, (__m256i)weights);
#else
  const Bits products = (Bits)((Halves)factor * (Halves)weights);  // each fits in 16 bits
  const Bits pairs = (Bits)(((Mask)(products << 16) >> 16) + ((Mask)products >> 16));
#endif
  return (Vec)((Bits)sum + pairs);
}

#endif

RNNCELLS_INLINE Vec add_sums(Vec a, Vec b) { return (Vec)((Bits)a + (Bits)b); }

#else

using Stored = Real;
using Weight = Real;

template <class T, class... Count>
RNNCELLS_INLINE Vec load_words(const T* from, Count... count) { return load(from, count...); }
RNNCELLS_INLINE Vec multiply_add(Vec sum, Vec factor, Vec weights) { return sum + factor * weights; }
RNNCELLS_INLINE Vec add_sums(Vec a, Vec b) { return a + b; }

#endif

#if defined(RNNCELLS_WIDENED)
constexpr Index kGroup = 2;
#else
constexpr Index kGroup = sizeof(Real) / sizeof(Weight);
#endif

using Sum = std::conditional_t<std::is_same_v<Weight, std::int8_t>, std::uint32_t, Real>;  // a lane of `add_sums`

constexpr Index words_in(Index width) { return ceil_div(width, kGroup); }

RNNCELLS_INLINE Vec splat_word(const Real* word) {
  std::make_unsigned_t<Integer> bits;
  std::memcpy(&bits, word, sizeof bits);
  return (Vec)(Bits{} + bits);
}

// Folding kLanes vectors of sums into one leaves the total of vector i in lane i. Folds may be nested.
template <int N>
RNNCELLS_INLINE Vec fold(const Vec* x) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    const Vec a = fold<N / 2>(x), b = fold<N / 2>(x + N / 2);
    return add_sums(evens(a, b), odds(a, b));
  }
}

// Turns one row's integer sums from an int8 product into floats.
struct Scaling {
  Real scale;
  Integer offset;

  Vec apply(Vec sums) const { return __builtin_convertvector((Mask)((Bits)sums - offset), Vec) * scale; }
};

// Writes a row of a factor as words, padded with zeros to whole vectors. In int8 the row's largest
// magnitude becomes 127; a NaN or an infinity in it makes the scale NaN.
inline Scaling narrow(Real* words, const Real* row, Index width) {
#if defined(RNNCELLS_BFLOAT16)
  for (Index j = 0; j < width; j += 2 * kLanes) store(words + j / 2, load_words(row + j, std::min(2 * kLanes, width - j)));
#elif defined(RNNCELLS_INT8)
  auto part = [&](Index j) __attribute__((always_inline)) {
    return j + kLanes <= width ? load(row + j) : load(row + j, std::max<Index>(width - j, 0));
  };
  Mask most{}, sum{};  // as integers, magnitudes keep their order and NaN is the largest
  for (Index j = 0; j < width; j += kLanes) {
    const Mask size = (Mask)part(j) & 0x7fffffff;
    most = size > most ? size : most;
  }
  const Real largest = ((Vec)across_lanes(most, [](Mask a, Mask b) { return a > b ? a : b; }))[0];
  const Real factor = largest > Real(1e-30) ? 127 / largest : 0, rounder = 3 << 22;
  for (Index j = 0; j < vectors_in(words_in(width)) * kLanes * kGroup; j += kLanes) {
    const Mask whole = (Mask)((Bits)(part(j) * factor + rounder) - (Bits)splat(rounder));
#if defined(__aarch64__)  // GCC would convert lane by lane
    const int8x16_t codes = vqtbl1q_s8((int8x16_t)whole, uint8x16_t{0, 4, 8, 12});
#else
    typedef std::conditional_t<kGroup == 2, std::int16_t, std::int8_t> Codes __attribute__((vector_size(kVectorBytes / kGroup)));
    const Codes codes = __builtin_convertvector(whole, Codes);
#endif
    std::memcpy(words + j / kGroup, &codes, kVectorBytes / kGroup);
    sum = (Mask)((Bits)sum + (Bits)whole);
  }
  sum = across_lanes(sum, [](Mask a, Mask b) { return (Mask)((Bits)a + (Bits)b); });
  return {largest / 127 + (largest - largest), Integer(kWeightExcess * sum[0])};
#endif
  return {1, 0};
}

template <class T>
struct RowsOf {
  T* data;
  Index stride;
  T* at(Index row, Index column = 0) const { return data + row * stride + column; }
  RowsOf from(Index column) const { return {data + column, stride}; }
};
using Rows = RowsOf<Real>;

template <class T>
RowsOf<T> corner(const Tensor* params, const Block& block) {
  const Tensor& param = params[block.array];
  return {static_cast<T*>(param.data) + block.row * param.row + block.column, param.row};
}

// Calls `use` with a dummy value of the tensor's element type: T, unless the format takes others too.
template <class T, class Use>
RNNCELLS_INLINE void with_type(const Tensor& tensor, Use use) {
#if defined(RNNCELLS_TAKES_HALVES)
  if (tensor.storage != Storage::plain) return tensor.storage == Storage::bfloat16 ? use(Bfloat16{}) : use(Float16{});
#endif
  if constexpr (!std::is_same_v<Stored, Real>)
    if (tensor.storage == Storage::plain) return use(Real{});
  use(T{});
}

// Calls `use` with a parameter's block, as rows of its element type.
template <class T, class Use>
RNNCELLS_INLINE void with_corner(const Tensor* params, const Block& block, Use use) {
  with_type<T>(params[block.array], [&](auto item) __attribute__((always_inline)) { use(corner<decltype(item)>(params, block)); });
}

// Words that run down the columns: term i of each is from row `row + i`, or zero from `rows` on.
template <class T>
RNNCELLS_INLINE Vec column_words(RowsOf<T> x, Index row,
                                 Index rows, Index lanes) {
#if defined(RNNCELLS_BFLOAT16)
  return pair(load(x.at(row), lanes), row + 1 < rows ? load(x.at(row + 1), lanes) : Vec{});
#elif defined(RNNCELLS_INT8)
  __builtin_trap();  // never reached: Program::takes_int8 rules out transposed blocks and outers
#else
  return load(x.at(row), lanes);
#endif
}

// Copies between a tensor and a buffer. Only a buffer has room for the rest of the last vector.
template <class T>
RNNCELLS_INLINE void copy_in(Real* buffer, const T* from, Index count) {
  for (; count > kLanes; count -= kLanes, buffer += kLanes, from += kLanes) store(buffer, load(from));
  store(buffer, load(from, count));
}

template <class T>
RNNCELLS_INLINE void copy_out(T* to, const Real* buffer, Index count) {
  if (count < kLanes) return store(to, load(buffer), count);
  const Index last = count - kLanes;  // the last vector overlaps the one before
  for (Index j = 0; j < last; j += kLanes) store(to + j, load(buffer + j));
  store(to + last, load(buffer + last));
}

RNNCELLS_INLINE void add_out(Real* to, const Real* from, Index count) {
  for (; count > kLanes; count -= kLanes, from += kLanes, to += kLanes) store(to, load(to) + load(from));
  store(to, load(to, count) + load(from, count), count);
}

}  // namespace
}  // namespace rnncells
