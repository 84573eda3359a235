// Runs calls on torch's threads. Compiled once for each format, as RNNCELLS_RUN.
#include "crew.h"
#include "wavefront.h"
#include "worker.h"

namespace rnncells {
namespace {

// It frees the arena's last worker, so no task may be reading that one.
Worker& new_worker(const Job& job, Index thread, Arena& arena) {
  arena.reset();
  return *new (arena.take<Worker>(1)) Worker(job.call, job.costs, job.division, thread, arena);
}

void run(const Job& job, Worker& worker, const Worker& leader) {
  const FlushDenormals flush(job.call.program->flushes);
  worker.run(leader);
}

void run_alone(const Job& job) {
  const std::unique_ptr<Arena, void (*)(Arena*)> arena(arenas_for(1), [](Arena* x) { x->reset(); });
  Worker& worker = new_worker(job, 0, *arena);
  run(job, worker, worker);
}

// Runs the first job and the rest of its wavefront. `workers` has an entry for each seat, which
// stays null if there is no memory for it.
void run_phases(const Job* jobs, Worker** workers, Crew::Hand& hand) {
  const Job& job = jobs[0];
  const Division& division = job.division;
  const Index seats = job.seats(), threads = division.threads();
  auto prepare = [&](Index seat) { workers[seat] = &new_worker(jobs[seat / threads], seat % threads, hand.arena(seat)); };
  auto are_all_made = [&] { return std::count(workers, workers + seats, nullptr) == 0; };
  auto run_with_others = [&](Index seat) {
    if (!are_all_made()) return;
    const Index leader = seat - seat % division.members;
    Relay& relay = workers[seat]->relay;
    if (seat >= threads) relay.follow(workers[leader - threads]->relay);
    relay.is_followed = seat == leader && seat + threads < seats;
    run(jobs[seat / threads], *workers[seat], *workers[leader]);
    relay.finish();
  };
  if (division.exchanges(job.call)) hand.together(seats, prepare, run_with_others);
  else if (job.levels > 1) hand.in_order(seats, prepare, run_with_others);
  else hand.each(seats, [&](Index seat) { prepare(seat), run(job, *workers[seat], *workers[seat]); });
  if (division.parts > 1 && (job.costs.gradients || !job.call.program->totals.empty()))
    hand.each(seats, [&](Index seat) {
      const FlushDenormals flush(job.call.program->flushes);
      if (are_all_made()) workers[seat]->gather_gradients(workers);
    });
}

}  // namespace

void RNNCELLS_RUN(const Call* calls, Index count) {
  const std::vector<Job> jobs = plan(calls, count);
  Index seats = 0;
  for (const Job& job : jobs) seats = std::max(seats, job.seats());
  if (seats == 1) {
    for (const Job& job : jobs) run_alone(job);
    return;
  }
  double cycles = 0;  // without the pool, where only teams get more threads than one
  for (const Job& job : jobs)
    cycles += job.division.work(job.call, job.costs) * (job.division.exchanges(job.call) ? 1 : job.division.threads());
  std::vector<Worker*> workers(count * seats);
  Crew::run(seats, cycles, [&](Crew::Hand& hand) {
    for (Index i = 0; i < count; i += jobs[i].levels) run_phases(&jobs[i], &workers[i * seats], hand);
  });
}

Divisions RNNCELLS_JOIN(divisions_in_, RNNCELLS_RUN)(const Call* calls, Index count) {
  const std::vector<Job> jobs = plan(calls, count);
  Divisions found;
  for (Index i = 0; i < count; i += jobs[i].levels) {
    const Division& division = jobs[i].division;
    found.push_back({jobs[i].levels, division.directions, division.parts, division.members});
  }
  return found;
}

}  // namespace rnncells
