// All that differs between Linux, macOS and Windows, and what torch has found out about the machine.
#pragma once

#include <cstdlib>

#include "program.h"

#ifdef _WIN32
#include <malloc.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef RNNCELLS_AVX512
#include <cpuid.h>
#endif

namespace rnncells {

using RangeFunction = void (*)(Index begin, Index end, void* context);

// The binding fills this in. It is not in the unnamed namespace, so that all formats share it.
struct Machine {
  Index cache_bytes;  // the L2 cache that one core can count on
  // Covers 0..count with ranges, on torch's threads. They may run side by side or one after another.
  void (*parallel_for)(Index count, RangeFunction function, void* context);
};
inline Machine machine;

namespace {

constexpr Index kHugePageBytes = 2 << 20;

// `bytes` is a multiple of kHugePageBytes. Null if there is no memory.
inline void* allocate_pages(Index bytes) {
#ifdef _WIN32
  return _aligned_malloc(bytes, 4096);
#else
  void* start;
  return posix_memalign(&start, kHugePageBytes, bytes) == 0 ? start : nullptr;
#endif
}

inline void free_pages(void* start) {
#ifdef _WIN32
  _aligned_free(start);
#else
  std::free(start);
#endif
}

// Asks for the huge pages that lie wholly in this memory. Only Linux offers them without privileges.
inline void ask_for_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  const std::uintptr_t first = (address + kHugePageBytes - 1) / kHugePageBytes, end = (address + bytes) / kHugePageBytes;
  if (first < end) madvise(reinterpret_cast<void*>(first * kHugePageBytes), (end - first) * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

inline void call_in_forked_children([[maybe_unused]] void (*function)()) {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, function);
#endif
}

// Tells the core that this thread is spinning.
inline void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` does nothing on most cores
#endif
}

#ifdef RNNCELLS_AVX512
// Not __builtin_cpu_supports, which is always false in a library that Zig has linked.
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

// A virtual machine takes microseconds over cpuid, so the answers are kept.
inline bool has_vnni() {
  static const bool found = Features(0).ecx & bit_AVX512VNNI;
  return found;
}

inline bool has_avx512_bfloat16() {
  static const bool found = Features(1).eax & bit_AVX512BF16;
  return found;
}
#endif

#if defined(__aarch64__) && defined(__linux__)
// The bits are Linux's HWCAP_ASIMDDP, HWCAP_CPUID and HWCAP2_BF16, which older headers do not all name.
inline bool has_sdot() { return getauxval(AT_HWCAP) >> 20 & 1; }

// bfdot does twice the work of a float32 multiply-add. Arm's own cores issue both at one rate, but Apple's
// issue bfdot too slowly to gain. So Macs multiply in float32, also when they run Linux.
inline bool has_fast_bfdot() {
  static const bool found = [] {
    std::uint64_t model = 0;
    if (getauxval(AT_HWCAP) >> 11 & 1) asm volatile("mrs %0, midr_el1" : "=r"(model));
    constexpr std::uint64_t kApple = 0x61;
    return (getauxval(AT_HWCAP2) >> 14 & 1) && (model >> 24 & 255) != kApple;
  }();
  return found;
}
#elif defined(__aarch64__) && defined(__APPLE__)
inline bool has_sdot() { return true; }  // every Mac from the M1 on
#else
inline bool has_sdot() { return false; }
#endif

}  // namespace
}  // namespace rnncells
