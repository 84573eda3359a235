// Runs calls on torch's OpenMP threads. Compiled once for each format, as RNNCELLS_RUN.
#ifdef _OPENMP
#include <omp.h>
#endif

#include "worker.h"

namespace rnncells {
namespace {

// The work of one of `granted` threads, which may be fewer than were asked for.
void work(const Call& call, Index thread, Index granted, bool is_last, const Worker** workers, std::atomic<bool>& failed) {
  thread_local Arena arena;
  auto meet_all = [&] {
    if (granted > 1) {
#pragma omp barrier
    }
  };
  const Load load(*call.program);
  const Division division = divide(call, load, granted);
  const bool gathers = division.parts > 1 && (load.gradients || !call.program->totals.empty());
  const bool shares = gathers || division.exchanges(call);
  Worker* worker = nullptr;
  try {
    if (thread < division.threads()) worker = new (arena.take<Worker>(1)) Worker(call, load, division, thread, arena);
  } catch (const std::bad_alloc&) {
    failed = true;
  }
  if (shares) workers[thread] = worker, meet_all();
  const bool runs = worker && !(shares && failed);
  const FlushDenormals flush(call.program->flushes);
  if (runs) worker->run(division.exchanges(call) ? *workers[thread - thread % division.members] : *worker);
  if (gathers) {
    meet_all();
    if (runs) worker->gather_gradients(workers);
  }
  if (shares || !is_last) meet_all();  // others may be reading this thread's memory, or will read its output
  arena.reset();
}

}  // namespace

void RNNCELLS_RUN(const Call* calls, Index count) {
  std::atomic<bool> failed{false};
  auto work_all = [&](Index thread, Index granted, const Worker** workers) {
    for (Index i = 0; i < count; ++i) work(calls[i], thread, granted, i + 1 == count, workers, failed);
  };
#ifdef _OPENMP
  auto is_large = [](const Call& call) { return divide(call, Load(*call.program), call.threads).threads() > 1; };
  if (std::any_of(calls, calls + count, is_large)) {
    std::vector<const Worker*> workers(calls->threads);
    // Asking for all of torch's threads keeps OpenMP from ending and restarting the spare ones.
#pragma omp parallel num_threads(calls->threads)
    work_all(omp_get_thread_num(), omp_get_num_threads(), workers.data());
  } else
#endif
    work_all(0, 1, nullptr);
  if (failed) throw std::bad_alloc();
}

}  // namespace rnncells
