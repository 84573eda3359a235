// Runs a shaped call on torch's OpenMP threads. Compiled once for each type, as RNNCELLS_RUN.
#ifdef _OPENMP
#include <omp.h>
#endif

#include <optional>

#include "worker.h"

namespace rnncells::shaped {
namespace {

// One thread's part of the call. All `granted` threads come here, even if the call needs fewer.
void work(Call call, Index thread, Index granted, const Worker** workers, std::atomic<bool>& failed) {
  thread_local Arena arena;
  auto meet_all = [&] {
    if (granted > 1) {
#pragma omp barrier
    }
  };
  if (granted < call.parts * call.members) call.parts = std::min(call.parts, granted), call.members = 1;
  const Index threads = call.parts * call.members;
  auto is_gradient = [](const Buffer& x) { return x.role == Role::gradient; };
  const bool gathers = call.parts > 1 && std::any_of(call.program->buffers.begin(), call.program->buffers.end(), is_gradient);
  auto are_all_made = [&] { return std::all_of(workers, workers + threads, [](const Worker* x) { return x; }); };
  std::optional<Worker> worker;
  try {
    if (thread < threads) workers[thread] = &worker.emplace(call, thread, arena);
  } catch (const std::bad_alloc&) {
    failed = true;
  }
  if (call.members > 1) meet_all();
  try {
    if (worker && (call.members == 1 || are_all_made())) worker->run(*workers[thread - thread % call.members]);
  } catch (const std::bad_alloc&) {
    failed = true, worker->give_up();
  }
  if (gathers) {
    meet_all();
    if (worker && are_all_made()) worker->gather_gradients(workers);
  }
  if (gathers || call.members > 1) meet_all();  // others may be reading this thread's memory
  worker.reset(), arena.reset();
}

}  // namespace

void RNNCELLS_RUN(const Call& call) {
  std::atomic<bool> failed{false};
  std::vector<const Worker*> workers(call.parts * call.members);
#ifdef _OPENMP
  if (workers.size() > 1 && call.threads > 1) {
    // Asking for all of torch's threads keeps OpenMP from ending and restarting the spare ones.
#pragma omp parallel num_threads(call.threads)
    work(call, omp_get_thread_num(), omp_get_num_threads(), workers.data(), failed);
  } else
#endif
    work(call, 0, 1, workers.data(), failed);
  if (failed) throw std::bad_alloc();
}

}  // namespace rnncells::shaped
