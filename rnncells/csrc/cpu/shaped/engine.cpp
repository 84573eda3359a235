// Runs a shaped call on torch's threads. Compiled once for each type, as RNNCELLS_RUN.
#include "../crew.h"
#include "worker.h"

namespace rnncells::shaped {
namespace {

// `workers` has an entry for each seat, which stays null if there is no memory for it.
void run_phases(const Call& call, std::unique_ptr<Worker>* workers, Crew::Hand& hand) {
  const Index seats = call.parts * call.members;
  auto is_gradient = [](const Buffer& x) { return x.role == Role::gradient; };
  const bool gathers = call.parts > 1 && std::any_of(call.program->buffers.begin(), call.program->buffers.end(), is_gradient);
  auto are_all_made = [&] { return std::count(workers, workers + seats, nullptr) == 0; };
  auto prepare = [&](Index seat) { workers[seat] = std::make_unique<Worker>(call, seat, hand.arena(seat)); };
  if (call.members > 1)
    hand.together(seats, prepare, [&](Index seat) {
      if (!are_all_made()) return;
      try {
        workers[seat]->run(*workers[seat - seat % call.members]);
      } catch (const std::exception&) {
        workers[seat]->give_up();
        throw;
      }
    });
  else
    hand.each(seats, [&](Index seat) {
      prepare(seat), workers[seat]->run(*workers[seat]);
      if (!gathers) workers[seat].reset();
    });
  if (gathers)
    hand.each(seats, [&](Index seat) {
      if (are_all_made()) workers[seat]->gather_gradients(workers);
    });
  // Each frees its own, once no other can be reading it.
  if (gathers || call.members > 1) hand.each(seats, [&](Index seat) { workers[seat].reset(); });
}

}  // namespace

void RNNCELLS_RUN(const Call& asked) {
  Call call = asked;
  if (call.threads < call.parts * call.members) call.parts = std::min(call.parts, call.threads), call.members = 1;
  std::vector<std::unique_ptr<Worker>> workers(call.parts * call.members);
  Crew::run(workers.size(), call.cycles * (call.members > 1 ? 1 : call.parts), [&](Crew::Hand& hand) { run_phases(call, workers.data(), hand); });
}

}  // namespace rnncells::shaped
