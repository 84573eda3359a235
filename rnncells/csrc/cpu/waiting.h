// How one thread waits for others: it spins while they are likely to be running, and then sleeps.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "platform.h"

namespace rnncells {

using Clock = std::chrono::steady_clock;

// Where threads sleep. Signals share these, so that they need no destructor and can lie in an arena.
struct Bed {
  std::mutex mutex;
  std::condition_variable alarm;
};
constexpr Index kBeds = 61;
inline Bed* beds;  // [kBeds]; never freed, since daemon threads outlive static objects

// When threads may yield again, after one lost its core for long. It is for all, since substitutes are new each call.
inline std::atomic<Clock::rep> yields_resume{0};

// What the calling thread has lately gained by the pool. The pool returns only when each of its
// threads has had a core, so on a busy machine a short call is quicker without it.
class PoolRecord {
 public:
  // For a call that would take so many cycles without the pool.
  bool is_worth_it(double cycles) const {
    return cycles > kCyclesPerSecond * std::chrono::duration<double>(last_visit_).count() || Clock::now() >= reopens_;
  }

  // A visit's time, and what its call would have taken without. Savings excuse a later delay, up to a point.
  void add(Clock::duration visit, Clock::duration without) {
    using namespace std::chrono_literals;
    savings_ = std::min<Clock::duration>(savings_ + without - visit, 20ms);
    if (savings_ >= 0s) return;
    reopens_ = Clock::now() + std::min<Clock::duration>(-32 * savings_, 500ms);
    last_visit_ = visit, savings_ = 0s;
  }

 private:
  static constexpr double kCyclesPerSecond = 4e9;
  Clock::duration savings_{}, last_visit_{};
  Clock::time_point reopens_{};
};
inline thread_local PoolRecord pool_record;

namespace {

// A thread's spins in vain. After each in a row, it does without for twice as long.
struct Backoff {
  Clock::duration pause{};
  Clock::time_point resumes{};
};

// False if `is_ready` has not come true within the time that is worth staying awake.
//
// Yielding costs nothing on an idle core, and is the quickest way to hand a shared one to a thread of
// the same call. But a busy process keeps the core for milliseconds, so beside one this only spins.
// That in turn is wasted if the awaited thread has no core, and then it gives up at once.
template <class Ready>
bool spin_until(Ready is_ready) {
  using namespace std::chrono_literals;
  constexpr Clock::duration kLongestSpin = 200us, kLongestPause = 50ms, kTimeSlice = 1ms, kWithoutYields = 250ms;
  auto spin_briefly = [&] {
    for (int i = 0; i < 32; ++i, relax())
      if (is_ready()) return true;
    return false;
  };
  if (spin_briefly()) return true;
  thread_local Backoff backoff;
  const Clock::time_point start = Clock::now();
  const bool yields = start.time_since_epoch().count() >= yields_resume;
  if (!yields && start < backoff.resumes) return false;
  for (Clock::time_point last = start; last < start + kLongestSpin;) {
    if (yields) std::this_thread::yield();
    const Clock::time_point now = Clock::now();
    if (yields && now - last > kTimeSlice) yields_resume = (now + kWithoutYields).time_since_epoch().count();
    if (spin_briefly()) return backoff.pause /= 2, true;
    last = now;
  }
  if (!yields) backoff = {std::min(2 * backoff.pause + kLongestSpin, kLongestPause), Clock::now() + backoff.pause};
  return false;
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
