// Runs calls on torch's OpenMP threads. Compiled once for each format, as RNNCELLS_RUN.
#ifdef _OPENMP
#include <omp.h>
#endif

#include "worker.h"

namespace rnncells {
namespace {

// A call, with its costs and its division among at most `threads` threads.
struct Job {
  const Call& call;
  Costs costs;
  Division division;

  Job(const Call& call, Index threads) : call(call), costs(*call.program), division(divide(call, costs, threads)) {}
};

// One thread's part of a job. All `granted` threads come here, even if the job needs fewer.
void work(const Job& job, Index thread, Index granted, bool is_last, const Worker** workers, std::atomic<bool>& failed) {
  thread_local Arena arena;
  auto meet_all = [&] {
    if (granted > 1) {
#pragma omp barrier
    }
  };
  const Call& call = job.call;
  const Division& division = job.division;
  const bool gathers = division.parts > 1 && (job.costs.gradients || !call.program->totals.empty());
  const bool shares = gathers || division.exchanges(call);
  Worker* worker = nullptr;
  try {
    if (thread < division.threads()) worker = new (arena.take<Worker>(1)) Worker(call, job.costs, division, thread, arena);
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

#ifdef _OPENMP
// Runs `first`, and the calls that follow it up to `end`, in one parallel region.
void run_in_parallel(const Job& first, const Call* end, std::atomic<bool>& failed) {
  const Index asked = first.call.threads;
  std::vector<const Worker*> workers(asked);
  // Asking for all of torch's threads keeps OpenMP from ending and restarting the spare ones.
#pragma omp parallel num_threads(asked)
  for (const Call* call = &first.call; call < end; ++call) {
    const Index granted = omp_get_num_threads();  // if fewer than asked, `first` has to be divided anew
    const Job job = call == &first.call && granted == asked ? first : Job(*call, granted);
    work(job, omp_get_thread_num(), granted, call + 1 == end, workers.data(), failed);
  }
}
#endif

}  // namespace

// Calls run on the caller's thread, until one is worth waking the others for.
void RNNCELLS_RUN(const Call* calls, Index count) {
  std::atomic<bool> failed{false};
  for (const Call* call = calls; call < calls + count; ++call) {
#ifdef _OPENMP
    const Job job(*call, call->threads);
    if (job.division.threads() > 1) {
      run_in_parallel(job, calls + count, failed);
      break;
    }
#else
    const Job job(*call, 1);
#endif
    work(job, 0, 1, true, nullptr, failed);
  }
  if (failed) throw std::bad_alloc();
}

}  // namespace rnncells
