// Scratch memory for one task during one call.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "platform.h"
#include "simd.h"

#ifdef RNNCELLS_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace rnncells {
namespace {

// AddressSanitizer sees only whole blocks, so it is told which parts are in use. New parts are filled with NaN.
#ifdef RNNCELLS_SANITIZE
constexpr Index kRedZoneBytes = 4096;
inline void forbid(void* start, Index bytes) { __asan_poison_memory_region(start, bytes); }
inline void allow(void* start, Index bytes) {
  __asan_unpoison_memory_region(start, bytes);
  std::memset(start, 0xff, bytes);
}
#else
constexpr Index kRedZoneBytes = 0;
inline void forbid(void*, Index) {}
inline void allow(void*, Index) {}
#endif

// Hands out uninitialized memory. The pages, never their contents, are kept for the next call:
// faulting them in again would cost a small call more than its work.
class alignas(2 * kLineBytes) Arena {
 public:
  template <class T>
  T* take(Index count) {
    static_assert(std::is_trivially_destructible_v<T>);
    if (count < 0 || count > kMostItems) throw std::bad_alloc();
    constexpr Index slack = std::max<Index>(Index{alignof(T)} - kLineBytes, 0);
    const Index bytes = slack + ceil_div(count * sizeof(T), kLineBytes) * kLineBytes + kRedZoneBytes;
    if (blocks_.empty() || used_ + bytes > size_) grow(std::max({bytes, taken_, wanted_}));
    char* start = blocks_.back().get() + (slack ? ceil_div(used_, alignof(T)) * Index{alignof(T)} : used_);
    used_ += bytes;
    taken_ += bytes;
    allow(start, count * sizeof(T));
    return reinterpret_cast<T*>(start);
  }

  Real* zeros(Index count) {
    Real* memory = take<Real>(count);
    std::fill_n(memory, count, Real{0});
    return memory;
  }

  // Ends the call. If it took several blocks, they are freed, and the next call gets one of their total size.
  void reset() {
    if (taken_ == 0) return;
    wanted_ = taken_ <= kKeptBytes ? taken_ : 0;
    if (blocks_.size() > 1 || size_ > kKeptBytes) blocks_.clear();
    if (!blocks_.empty()) forbid(blocks_.back().get(), used_);
    used_ = taken_ = 0;
  }

 private:
  static constexpr Index kMostItems = Index{1} << 48, kKeptBytes = 64 << 20;

  // Huge pages spread evenly over the L2 cache, so weights that nearly fill it stay there.
  void grow(Index bytes) {
    const Index size = ceil_div(std::max<Index>(bytes, 1), kHugePageBytes) * kHugePageBytes;
    Block block(static_cast<char*>(allocate_pages(size)), free_pages);
    if (!block) throw std::bad_alloc();
    ask_for_huge_pages(block.get(), size);
    forbid(block.get(), size);
    blocks_.push_back(std::move(block));
    size_ = size;
    used_ = 0;
  }

  using Block = std::unique_ptr<char, void (*)(void*)>;
  std::vector<Block> blocks_;
  Index size_ = 0, used_ = 0;  // of the last block
  Index taken_ = 0, wanted_ = 0;
};

// A run of items in an arena.
template <class T>
struct Span {
  T* data = nullptr;
  Index size = 0;

  T* begin() const { return data; }
  T* end() const { return data + size; }
  T& operator[](Index i) const { return data[i]; }
};

}  // namespace
}  // namespace rnncells
