#pragma once

#include <deque>
#include <vector>

#include "backends/cpu/cost.h"
#include "backends/cpu/exchange/ragged.h"
#include "backends/cpu/run/task.h"
#include "backends/cpu/threads/teams.h"
#include "backends/cpu/threads/workers.h"

namespace shardwise::cpu {

// A Program, bound to kernels and threads: the steps that all teams take in order, each team with
// its own tasks.
//
// A team finishes a step for all its devices before it takes the next, and waits only for signals
// of earlier steps, so any number of devices runs on any number of threads. An exchange is
//
//   start:  signal
//   wait:   await the sources, pull, signal; the same for a second phase; await the readers
//
// where signals and waits are left out if there is only one team. A Repeat is a step with no tasks,
// followed by those of its body, which are bound once. An exchange with other processes is
//
//   start:  signal, start the remote exchange
//   wait:   await the sources, pull, await the remote exchange, signal; pull from results; await
//   the readers
//
// A ragged exchange has one phase, and fills its result from its base before it signals.
struct BoundProgram {
  // A Control step is a signal, or the head of a Repeat.
  enum class Role : uint8_t { Control, Kernel, Pull, AwaitDevices, Send, AwaitProcesses };

  struct Purpose {
    Role role = Role::Control;
    const Program* program = nullptr;  // the launched one, or a body
    const Instruction* instruction = nullptr;

    // Work, unlike a signal or a wait, may be skipped when the run is stopping.
    bool is_work() const { return role == Role::Kernel || role == Role::Pull; }
  };

  struct Step {
    Purpose purpose;
    bool is_shared = false;  // by all threads of a team; otherwise its first works alone
    std::vector<std::vector<TaskPtr>> tasks;  // by team

    // For a Repeat: how many of the next steps are its body, and how often they run.
    int body_steps = 0;
    int64_t trips = 0;

    // A loop that ends on a condition has no `trips`, but an address where each team reads the
    // condition.
    std::vector<Address> conditions;
  };

  std::vector<int> positions;  // of this process's devices, which `teams` numbers from zero
  Teams teams;
  std::deque<TeamState> team_states;
  std::deque<Shards> exchanged;  // what the pulls read
  std::deque<RaggedExchange> ragged_exchanges;
  std::vector<Step> steps;
  bool has_names = false;            // see name_tasks
  std::vector<std::byte> constants;  // the Program's, and then those of its bodies

  int64_t scratch_bytes = 0;
  int64_t shared_scratch_bytes = 0;
  int64_t bytes_exchanged = 0;  // in one run, where that does not depend on the data
};

using KernelBinder = KernelPtr (*)(const Binding& binding);

// Binds on the workers, each for its own devices, in time linear in the Program. This process must
// have at least one device of the Program's mesh.
std::unique_ptr<BoundProgram> bind_program(const Program& program, Workers& workers,
                                           KernelBinder binder, const Thresholds& thresholds);

}  // namespace shardwise::cpu
