// How one thread waits for others: it spins while they are likely to be running, and then sleeps.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "platform.h"

namespace rnncells {

// Where threads sleep. Signals share these, so that they need no destructor and can lie in an arena.
struct Bed {
  std::mutex mutex;
  std::condition_variable alarm;
};
constexpr Index kBeds = 61;
inline Bed* beds;  // [kBeds]; never freed, since daemon threads outlive static objects

namespace {

using Clock = std::chrono::steady_clock;

// False if `is_ready` has not come true in about the time that sleeping and waking would take.
template <class Ready>
bool spin_until(Ready is_ready) {
  constexpr auto kLongest = std::chrono::microseconds(100);
  for (Clock::time_point end{};;) {
    for (int i = 0; i < 32; ++i, relax())
      if (is_ready()) return true;
    const Clock::time_point now = Clock::now();
    if (end == Clock::time_point{}) end = now + kLongest;
    if (now > end) return false;
  }
}

// Whoever makes a condition true calls `notify` afterwards. That is cheap if nobody sleeps.
class Signal {
 public:
  template <class Ready>
  void await(Ready is_ready) {
    if (!spin_until(is_ready))
      while (!sleep_until(is_ready, std::chrono::seconds(1))) continue;
  }

  // False if `is_ready` has not come true within `longest`.
  template <class Ready>
  bool sleep_until(Ready is_ready, Clock::duration longest) {
    std::unique_lock lock(bed().mutex);
    return bed().alarm.wait_for(lock, longest, [&] {
      has_sleepers_ = true;
      std::atomic_thread_fence(std::memory_order_seq_cst);
      return is_ready();
    });
  }

  void notify() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!has_sleepers_ || !has_sleepers_.exchange(false)) return;
    bed().mutex.lock(), bed().mutex.unlock();  // a thread that was about to sleep has now done so
    bed().alarm.notify_all();
  }

 private:
  Bed& bed() const { return beds[reinterpret_cast<std::uintptr_t>(this) % kBeds]; }

  std::atomic<bool> has_sleepers_{false};
};

}  // namespace
}  // namespace rnncells
