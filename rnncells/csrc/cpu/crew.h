// Runs a call's tasks on torch's threads, however many of those turn up.
//
// The division of a call fixes its tasks, and so the bits of its results; which thread runs a task
// does not matter. Tasks come in phases, and each has a seat, with that seat's scratch memory. The
// pool deals the seats to its threads, but it may have fewer than it claims (in a nested call, under
// OMP_DYNAMIC, in a forked child), or be slow to start them. So a thread that is done takes the
// tasks that nobody has begun. Tasks that meet at barriers need a thread each, and for those the
// crew starts substitutes. While the pool is slower than that, the caller does without it.
#pragma once

#include <cfenv>
#include <thread>

#include "arena.h"
#include "waiting.h"

namespace rnncells {
namespace {

// The scratch memory of the calling thread's calls, by seat.
inline Arena* arenas_for(Index seats) {
  thread_local std::vector<Arena> arenas;
  if (Index(arenas.size()) < seats) arenas.resize(seats);
  return arenas.data();
}

class Crew {
 public:
  class Hand;

  // Every thread calls `script(hand)`, which must go through the same phases in each. Returns when
  // all tasks have run. If any threw, or no thread could be had for it, this throws std::bad_alloc.
  // `cycles` is about what the call would take without the pool.
  template <class Script>
  static void run(Index seats, double cycles, Script script) {
    Crew crew(seats, &script, [](void* x, Hand& hand) { (*static_cast<Script*>(x))(hand); });
    if (seats > 1 && pool_record.is_worth_it(cycles)) {
      const Clock::time_point start = Clock::now();
      machine.parallel_for(seats, enter, &crew);
      pool_record.add(Clock::now() - start, Clock::duration(crew.time_without_pool_));
    } else {
      enter(0, seats, &crew);
    }
    // The last tasks may be running on substitutes, which may yet start others.
    crew.signal_.await([&] { return crew.substitutes_at_work_ == 0; });
    for (Substitute& substitute : crew.substitutes_)
      if (substitute.thread.joinable()) substitute.thread.join();
    for (Index seat = 0; seat < seats; ++seat) crew.arenas_[seat].reset();
    if (crew.has_failed_) throw std::bad_alloc();
  }

  // One thread's way through the phases. A phase starts when all tasks of the last have ended.
  class Hand {
   public:
    Hand(Crew& crew, Index begin, Index end) : crew_(crew), begin_(begin), end_(end) {}

    Arena& arena(Index seat) const { return crew_.arenas_[seat]; }

    // A phase of `task(seat)` for the first `count` seats. These tasks must not wait for each other.
    template <class Task>
    void each(Index count, Task task) {
      run_phase(count, [&](Index seat) { crew_.time_without_pool_ += timed(task, seat).count(); });
    }

    // As `each`, but the tasks may wait for each other. They start once all seats have a thread and
    // have been through `prepare`. A seat that could get no thread takes part in neither.
    template <class Prepare, class Task>
    void together(Index count, Prepare prepare, Task task) {
      arrivals_ += count;
      run_phase(count, [&](Index seat) {
        const Clock::duration preparing = timed(prepare, seat);
        call_the_roll(count);
        crew_.time_without_pool_ += ((preparing + timed(task, seat)) / count + kThreadStart).count();
      });
    }

    // As `together`, for tasks that wait only for earlier seats. One thread can run those by itself.
    template <class Prepare, class Task>
    void in_order(Index count, Prepare prepare, Task task) {
      const bool is_alone = end_ - begin_ == Index(crew_.claims_.size()) && crew_.substitutes_at_work_ == 0;
      if (!is_alone) return together(count, prepare, task);
      // A substitute that joins later goes through `together` here, so the counts must come out the same.
      for (Index seat = 0; seat < count; ++seat) crew_.time_without_pool_ += timed(prepare, seat).count();
      arrivals_ += count, crew_.arrived_ += count;
      each(count, task);
    }

   private:
    // Longer than a busy machine takes to give a woken thread its turn.
    static constexpr auto kPatience = std::chrono::milliseconds(10);
    static constexpr auto kThreadStart = std::chrono::microseconds(40);

    template <class Task>
    void run_phase(Index count, Task task) {
      crew_.signal_.await([&] { return crew_.ended_ >= tasks_; });
      ++phase_, tasks_ += count;
      auto take = [&](Index begin, Index end) {
        for (Index seat = begin; seat < end; ++seat)
          if (claim(seat)) task(seat), crew_.count(crew_.ended_, tasks_);
      };
      take(begin_, std::min(end_, count));
      auto is_claimed = [&](const std::atomic<Index>& phase) { return phase >= phase_; };
      if (!spin_until([&] { return std::all_of(crew_.claims_.begin(), crew_.claims_.begin() + count, is_claimed); })) take(0, count);
    }

    template <class Task>
    Clock::duration timed(Task& task, Index seat) {
      const Clock::time_point start = Clock::now();
      try {
        task(seat);
      } catch (const std::exception&) {
        crew_.has_failed_ = true;
      }
      return Clock::now() - start;
    }

    bool claim(Index seat) {
      std::atomic<Index>& claimed = crew_.claims_[seat];
      Index last = claimed;
      return last < phase_ && claimed.compare_exchange_strong(last, phase_);
    }

    void call_the_roll(Index count) {
      auto are_all_here = [&] { return crew_.arrived_ >= arrivals_; };
      crew_.count(crew_.arrived_, arrivals_);
      fill_seats(begin_, std::min(end_, count));
      while (!spin_until(are_all_here) && !crew_.signal_.sleep_until(are_all_here, kPatience)) fill_seats(0, count);
    }

    void fill_seats(Index begin, Index end) {
      for (Index seat = begin; seat < end; ++seat) {
        Substitute& substitute = crew_.substitutes_[seat];
        if (crew_.claims_[seat] >= phase_ || substitute.is_called.exchange(true)) continue;
        try {
          ++crew_.substitutes_at_work_;
          substitute.thread = std::thread([&crew = crew_, seat] {
            enter(seat, seat + 1, &crew);
            if (--crew.substitutes_at_work_ == 0) crew.signal_.notify();
          });
        } catch (const std::exception&) {
          --crew_.substitutes_at_work_, substitute.is_called = false;
          if (claim(seat)) crew_.has_failed_ = true, crew_.count(crew_.arrived_, arrivals_), crew_.count(crew_.ended_, tasks_);
        }
      }
    }

    Crew& crew_;
    const Index begin_, end_;                     // the seats that were dealt to this thread
    Index phase_ = 0, tasks_ = 0, arrivals_ = 0;  // in all phases so far
  };

 private:
  struct Substitute {
    std::atomic<bool> is_called{false};
    std::thread thread;
  };

  Crew(Index seats, void* script, void (*play)(void*, Hand&))
      : script_(script), play_(play), arenas_(arenas_for(seats)), claims_(seats), substitutes_(seats) {
    std::fegetenv(&mode_);
  }

  // Tasks run in the caller's floating-point mode, which torch.set_flush_denormal sets for one thread only.
  static void enter(Index begin, Index end, void* context) noexcept {
    Crew& crew = *static_cast<Crew*>(context);
    std::fenv_t own;
    std::fegetenv(&own), std::fesetenv(&crew.mode_);
    Hand hand(crew, begin, end);
    crew.play_(crew.script_, hand);
    std::fesetenv(&own);
  }

  void count(std::atomic<Index>& counter, Index awaited) {
    if (++counter == awaited) signal_.notify();
  }

  void* const script_;
  void (*const play_)(void*, Hand&);
  Arena* const arenas_;
  std::fenv_t mode_;
  std::vector<std::atomic<Index>> claims_;  // for each seat, the last phase in which a thread took it
  std::vector<Substitute> substitutes_;
  alignas(kLineBytes) std::atomic<Index> ended_{0};
  std::atomic<Index> arrived_{0}, substitutes_at_work_{0};
  std::atomic<Clock::rep> time_without_pool_{0};  // as the tasks that have ended suggest
  std::atomic<bool> has_failed_{false};
  Signal signal_;
};

}  // namespace
}  // namespace rnncells
