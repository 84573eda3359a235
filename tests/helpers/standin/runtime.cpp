// Runs a kernel on the CPU: a thread for each block, and in it a coroutine for each CUDA thread.
//
// A warp runs as far as it can before the next one starts, so a missing barrier shows every time.
// Shared memory starts as NaN, and each access is checked for its bounds and its alignment.
#include <ucontext.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

using Words = const unsigned*;

enum Error { NONE, TRAP, OUT_OF_BOUNDS, MISALIGNED, DIVERGED };  // as in __init__.py
enum Wait { RUNNABLE, FOR_WARP, FOR_BLOCK, DONE };
constexpr size_t STACK_BYTES = 1 << 16;

struct Range {
  uintptr_t start, stop;
  bool holds(uintptr_t p, size_t size) const { return start <= p && p + size <= stop; }
};

struct Launch {
  void (*entry)(const void*);
  const void* arguments;
  unsigned threads, shared_bytes, polls;
  std::vector<Range> tensors;
  std::atomic<int> error{NONE};
};

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  Wait wait = RUNNABLE;
  void (*collective)(Thread* warp) = nullptr;  // what its warp waits to do, and with what
  void* result;
  const unsigned *a, *b;
  int size, mask;
};

struct Block {
  Launch& launch;
  unsigned index, current = 0;
  std::vector<Thread> threads{launch.threads};
  std::vector<char> shared = std::vector<char>(launch.shared_bytes, char(0xff));
  ucontext_t scheduler;
};

thread_local Block* block;

Thread& self() { return block->threads[block->current]; }

void pause_for(Wait wait) {
  self().wait = wait;
  swapcontext(&self().context, &block->scheduler);
}

void report(Error error) {
  int none = NONE;
  block->launch.error.compare_exchange_strong(none, error);
}

void stop_with(Error error) {
  report(error);
  pause_for(DONE);
}

void run_thread() {
  block->launch.entry(block->launch.arguments);
  pause_for(DONE);
}

// Until its lanes reach a barrier or the end. They must all do the same.
Wait run_warp(unsigned first) {
  Thread* warp = &block->threads[first];
  for (;;) {
    for (unsigned lane = 0; lane < 32; ++lane) {
      block->current = first + lane;
      swapcontext(&block->scheduler, &warp[lane].context);
      if (warp[lane].wait != warp->wait || warp[lane].collective != warp->collective) {
        report(DIVERGED);
      }
      if (block->launch.error) return DONE;
    }
    if (warp->wait != FOR_WARP) return warp->wait;
    warp->collective(warp);
  }
}

void run_block(Launch& launch, unsigned index) {
  Block own{launch, index};
  block = &own;
  for (Thread& thread : own.threads) {
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack.get();
    thread.context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&thread.context, run_thread, 0);
  }
  const unsigned warps = launch.threads / 32;
  for (unsigned round = index, ended = 0; !ended && !launch.error; ++round) {
    const bool backward = round % 3 == 1;  // so that every barrier is met in both orders
    for (unsigned i = 0; i < warps && !launch.error; ++i) {
      ended += run_warp(32 * (backward ? warps - 1 - i : i)) == DONE;
    }
    if (ended % warps) report(DIVERGED);
  }
}

void together(void (*collective)(Thread*), void* result) {
  self().collective = collective;
  self().result = result;
  pause_for(FOR_WARP);
}

void shuffle_warp(Thread* warp) {
  char values[32][8];
  for (int i = 0; i < 32; ++i) memcpy(values[i], warp[i].result, warp[i].size);
  for (int i = 0; i < 32; ++i) memcpy(warp[i].result, values[i ^ warp[i].mask], warp[i].size);
}

float as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
unsigned as_bits(float x) { return __builtin_bit_cast(unsigned, x); }
unsigned short short_at(const unsigned* words, int i) { return words[i / 2] >> i % 2 * 16; }

float half_at(Words words, int i) { return __builtin_bit_cast(Half, short_at(words, i)); }
float bfloat_at(Words words, int i) { return as_float(unsigned(short_at(words, i)) << 16); }
float tf32_at(Words words, int i) { return as_float(words[i] & ~0x1fffu); }

// The layouts of the PTX ISA's "Matrix Fragments for mma.m16n8k16 with floating point type" and,
// for TF32, "Matrix Fragments for mma.m16n8k8". `i` numbers a lane's elements, low half first.
template <int DEPTH, float (*element)(const unsigned*, int)>
void mma_warp(Thread* warp) {
  float a[16][DEPTH], b[DEPTH][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, member = lane % 4;
    for (int i = 0; i < DEPTH / 2; ++i) {
      const bool is_upper = DEPTH == 16 ? i < 2 || (4 <= i && i < 6) : i == 0 || i == 2;
      const int column = DEPTH == 16 ? member * 2 + (i & 1) + 8 * (i >= 4) : member + 4 * (i >= 2);
      a[is_upper ? group : group + 8][column] = element(warp[lane].a, i);
    }
    for (int i = 0; i < DEPTH / 4; ++i) {
      const int row = DEPTH == 16 ? member * 2 + (i & 1) + 8 * (i >= 2) : member + 4 * i;
      b[row][group] = element(warp[lane].b, i);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + 8 * (i >= 2), column = lane % 4 * 2 + (i & 1);
      float& c = static_cast<float*>(warp[lane].result)[i];
      for (int k = 0; k < DEPTH; ++k) c += a[row][k] * b[k][column];
    }
  }
}

void mma(void (*collective)(Thread*), float* c, const unsigned* a, const unsigned* b) {
  self().a = a;
  self().b = b;
  together(collective, c);
}

unsigned to_half(float x) { return __builtin_bit_cast(unsigned short, Half(x)); }

unsigned to_bfloat(float x) {
  return std::isnan(x) ? 0x7fff : (as_bits(x) + 0x7fff + (as_bits(x) >> 16 & 1)) >> 16;
}

}  // namespace

extern "C" {

unsigned max_polls() { return block->launch.polls; }
void fail() { stop_with(TRAP); }
unsigned thread_index() { return block->current; }
unsigned block_index() { return block->index; }
void sync_block() { pause_for(FOR_BLOCK); }
char* shared_memory() { return block->shared.data(); }

void check_access(const void* pointer, size_t size, size_t alignment) {
  const uintptr_t p = uintptr_t(pointer), shared = uintptr_t(shared_memory());
  if (p % alignment) stop_with(MISALIGNED);
  if (Range{shared, shared + block->shared.size()}.holds(p, size)) return;
  for (Range range : block->launch.tensors) {
    if (range.holds(p, size)) return;
  }
  stop_with(OUT_OF_BOUNDS);
}

void increment_release(unsigned* counter) {
  check_access(counter, 4, 4);
  __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE);
}

// Slow, so that the block which arrives last runs well ahead of those that waited.
unsigned read_acquire(const unsigned* counter) {
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  if (block->launch.error) pause_for(DONE);
  return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
}

void shuffle(void* x, size_t size, int mask) {
  self().size = size;
  self().mask = mask;
  together(shuffle_warp, x);
}

void mma_half(float* c, Words a, Words b) { mma(mma_warp<16, half_at>, c, a, b); }
void mma_bfloat(float* c, Words a, Words b) { mma(mma_warp<16, bfloat_at>, c, a, b); }
void mma_tf32(float* c, Words a, Words b) { mma(mma_warp<8, tf32_at>, c, a, b); }

float float_from_half(unsigned short x) { return __builtin_bit_cast(Half, x); }
unsigned pack_halves(float low, float high) { return to_half(low) | to_half(high) << 16; }
unsigned pack_bfloats(float low, float high) { return to_bfloat(low) | to_bfloat(high) << 16; }
float round_to_tf32(float x) {
  return std::isnan(x) ? x : as_float((as_bits(x) + 0x1000) & ~0x1fffu);
}

// `ranges` has the start and the stop of each tensor. Only a cooperative launch's blocks overlap.
int launch(void (*entry)(const void*), const void* arguments, unsigned blocks, unsigned threads,
           unsigned shared_bytes, int cooperative, unsigned polls, const Range* ranges, int count) {
  Launch launch{entry, arguments, threads, shared_bytes, polls, {ranges, ranges + count}};
  std::vector<std::thread> workers;
  for (unsigned i = 0; i < blocks; ++i) {
    if (cooperative) workers.emplace_back(run_block, std::ref(launch), i);
    else run_block(launch, i);
  }
  for (std::thread& worker : workers) worker.join();
  return launch.error;
}

}  // extern "C"
