// Plans the levels of a stack together.
//
// A level needs only the steps of the one below that it has reached itself. So in a wavefront
// several levels run at once, each on its own threads and a chunk of steps behind the one below.
// That keeps threads busy where there are too few rows and columns to divide.
#pragma once

#include <cmath>
#include <vector>

#include "team.h"

namespace rnncells {
namespace {

// One level's call, with its costs and its division.
struct Job {
  const Call& call;
  Costs costs;
  Division division;
  Index levels = 1;  // of the wavefront that starts here. They have one division, and so the same rows in a team

  explicit Job(const Call& call) : call(call), costs(*call.program), division(divide(call, costs, call.threads)) {}

  Index seats() const { return levels * division.threads(); }
};

struct Wavefront {
  Index levels = 1;
  Division division;
  double saving = 0;  // in cycles, against running the levels one after another

  Wavefront() = default;

  Wavefront(const Job* jobs, Index count) : levels(count) {
    const Job* slowest = std::max_element(jobs, jobs + levels, [](const Job& a, const Job& b) {
      return Division().work(a.call, a.costs) < Division().work(b.call, b.costs);
    });
    const Call& call = slowest->call;
    division = divide(call, slowest->costs, call.threads / levels);
    if (ceil_div(call.batch, division.parts) > kMostRows) return;
    // Short chunks get the top level started sooner. Long ones fetch the input weights less often.
    const double work = division.work(call, slowest->costs), lag = (levels - 1) * work / call.steps;
    const double handover = 600 + double(slowest->costs.other_weights) / division.members;
    division.chunk_steps = std::ceil(std::sqrt(call.steps * handover / lag));
    saving = -(work + division.chunk_steps * lag + ceil_div(call.steps, division.chunk_steps) * handover);
    saving -= levels * start_cycles(call, levels * division.threads());
    for (const Job* job = jobs; job < jobs + levels; ++job) saving += job->division.cycles(job->call, job->costs);
  }

 private:
  static constexpr Index kMostRows = 32;  // a worker may take more in several passes, and only its last one can be followed
};

inline std::vector<Job> plan(const Call* calls, Index count) {
  std::vector<Job> jobs(calls, calls + count);
  if (calls->steps == 1 || calls->directions > 1 || calls->reverse[0]) return jobs;
  for (Index first = 0; first < count; first += jobs[first].levels) {
    Wavefront best;
    for (Index levels = std::min(count - first, calls->threads); levels > 1; levels = ceil_div(levels, 2))
      if (const Wavefront other(&jobs[first], levels); other.saving > best.saving) best = other;
    jobs[first].levels = best.levels;
    for (Index i = 0; best.levels > 1 && i < best.levels; ++i) jobs[first + i].division = best.division;
  }
  return jobs;
}

}  // namespace
}  // namespace rnncells
