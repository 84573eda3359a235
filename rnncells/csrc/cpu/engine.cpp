// Runs calls on torch's threads. Compiled once for each format, as RNNCELLS_RUN.
#include "crew.h"
#include "worker.h"

namespace rnncells {
namespace {

// A call, with its costs and its division.
struct Job {
  const Call& call;
  Costs costs;
  Division division;

  explicit Job(const Call& call) : call(call), costs(*call.program), division(divide(call, costs, call.threads)) {}

  // It frees the arena's last worker, so no task may be reading that one.
  Worker& new_worker(Index seat, Arena& arena) const {
    arena.reset();
    return *new (arena.take<Worker>(1)) Worker(call, costs, division, seat, arena);
  }
};

void run(const Job& job, Worker& worker, const Worker& leader) {
  const FlushDenormals flush(job.call.program->flushes);
  worker.run(leader);
}

void run_alone(const Job& job) {
  const std::unique_ptr<Arena, void (*)(Arena*)> arena(arenas_for(1), [](Arena* x) { x->reset(); });
  Worker& worker = job.new_worker(0, *arena);
  run(job, worker, worker);
}

// `workers` has an entry for each seat, which stays null if there is no memory for it.
void run_phases(const Job& job, Worker** workers, Crew::Hand& hand) {
  const Division& division = job.division;
  const Index seats = division.threads();
  auto prepare = [&](Index seat) { workers[seat] = &job.new_worker(seat, hand.arena(seat)); };
  auto are_all_made = [&] { return std::count(workers, workers + seats, nullptr) == 0; };
  if (division.exchanges(job.call))
    hand.together(seats, prepare, [&](Index seat) {
      if (are_all_made()) run(job, *workers[seat], *workers[seat - seat % division.members]);
    });
  else
    hand.each(seats, [&](Index seat) { prepare(seat), run(job, *workers[seat], *workers[seat]); });
  if (division.parts > 1 && (job.costs.gradients || !job.call.program->totals.empty()))
    hand.each(seats, [&](Index seat) {
      const FlushDenormals flush(job.call.program->flushes);
      if (are_all_made()) workers[seat]->gather_gradients(workers);
    });
}

// Runs `first`, and the calls that follow it up to `end`, in one visit to the pool.
void run_in_parallel(const Job& first, const Call* end) {
  std::vector<Job> jobs;
  jobs.reserve(end - &first.call);
  for (const Call* call = &first.call; call < end; ++call) jobs.push_back(call == &first.call ? first : Job(*call));
  Index seats = 0;
  for (const Job& job : jobs) seats = std::max(seats, job.division.threads());
  std::vector<Worker*> workers(jobs.size() * seats);
  Crew::run(seats, [&](Crew::Hand& hand) {
    for (Index i = 0; i < Index(jobs.size()); ++i) run_phases(jobs[i], &workers[i * seats], hand);
  });
}

}  // namespace

// Calls run on the caller's thread, until one is worth waking the others for.
void RNNCELLS_RUN(const Call* calls, Index count) {
  for (const Call* call = calls; call < calls + count; ++call) {
    const Job job(*call);
    if (job.division.threads() > 1) return run_in_parallel(job, calls + count);
    run_alone(job);
  }
}

}  // namespace rnncells
