#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "backends/cpu/exchange/pull.h"
#include "backends/cpu/kernels/kernel.h"
#include "backends/cpu/memory/frame.h"
#include "backends/cpu/threads/sync.h"
#include "backends/cpu/threads/work_stealing.h"
#include "runtime/faults.h"
#include "runtime/spans.h"

namespace shardwise::cpu {

class Worker;

// What the threads of one team share while they run.
struct TeamState {
  int size = 1;
  Barrier barrier;
  Progress progress;  // through the signals of exchanges, for other teams
  std::byte* shared_scratch = nullptr;

  // All threads must skip a kernel or none, so the request to stop is sampled only at a barrier.
  const std::atomic<bool>* stop_request = nullptr;
  bool is_stopping = false;

  // Between kernels, a `thief` steals work while it waits.
  void arrive_and_wait(const Worker* thief = nullptr);
};

// What one core needs to run tasks. It outlives runs, so that they allocate nothing.
class alignas(kFalseSharingBytes) Worker final : public Team {
 public:
  const Frame* frame = nullptr;
  TeamState* team = nullptr;
  int thread = 0;
  int threads = 1;      // how many share the running task
  ir::NodeId node = 0;  // of the running kernel, or of the outermost loop that holds it
  const ir::Node* origin = nullptr;  // the running kernel's own node

  Offer offer;
  std::vector<Offer*> others;  // the offers from which it steals

  HostBlock scratch;
  HostBlock shared_scratch;  // used if this is the first worker of its team
  std::vector<std::byte*> pointers;
  Pull::Terms terms;
  std::vector<Range> covered_rows;
  std::vector<Span> spans;  // measured, and not yet reported

  // What went wrong in this run.
  std::vector<BadIndex> bad_indices;  // the smallest of each origin
  std::exception_ptr failure;

  void barrier() override;
  void report_bad_index(int64_t index, int64_t length) override;
};

// The smallest unit of a team's work: one device's kernel or pull, or one signal or wait.
class Task {
 public:
  virtual ~Task() = default;
  virtual void run(Worker& worker) const = 0;

  std::optional<int> position;  // of its device, unless it is the whole team's

  // name_tasks sets these two when a run is timed.
  ActivityPtr activity;
  int device = 0;
};

using TaskPtr = std::unique_ptr<Task>;

// The kernel's shared scratch is at `scratch_offset` of the device's arena, or else is the team's.
TaskPtr kernel_task(KernelPtr kernel, const Binding& binding, ir::NodeId node, int position,
                    std::optional<int64_t> scratch_offset);
TaskPtr pull_task(Pull pull);

// Wraps `pull` in a task that adds its bytes to the metrics each time that it runs.
TaskPtr metered(TaskPtr pull, int64_t bytes);

class RaggedExchange;
class RemoteTransfer;

// One device's two steps of a ragged exchange. The second adds what has moved to the metrics.
TaskPtr fill_task(const RaggedExchange& exchange, int position);
TaskPtr pull_task(const RaggedExchange& exchange, int position, std::vector<int> sources);

// Each team has a start task and a wait task. The last team to reach its start task starts the
// remote exchange, and each team waits for the end in its wait task.
struct RemoteTasks {
  std::vector<TaskPtr> starts;
  std::vector<TaskPtr> waits;
};
RemoteTasks remote_tasks(std::unique_ptr<RemoteTransfer> remote, int teams);

// All teams give the same signals in the same order, so a count names a signal. signal_task raises
// the team's progress by one. await_task waits until `others` have given all but the last `lag` of
// the signals that this team has given.
TaskPtr signal_task();
TaskPtr await_task(std::vector<Progress*> others, int64_t lag);

}  // namespace shardwise::cpu
