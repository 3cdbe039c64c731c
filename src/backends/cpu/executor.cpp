#include "backends/cpu/executor.h"

#include <utility>

namespace shardwise::cpu {
namespace {

void reserve(HostBlock& block, int64_t bytes) {
  if (block.data() != nullptr && block.size() >= bytes) return;
  block = {};
  block = HostBlock(bytes);
}

// A thread that failed must still give its signals, or others would wait for ever.
void run_tasks(const std::vector<TaskPtr>& tasks, Worker& worker) {
  for (const TaskPtr& task : tasks) {
    try {
      task->run(worker);
    } catch (...) {
      if (!worker.failure) worker.failure = std::current_exception();
    }
  }
}

// A crew meets before and after each step that it shares. Between those, its first thread runs on.
void run_steps(const Script& script, int crew_index, Worker& worker) {
  Crew& crew = *worker.crew;
  bool last_was_shared = false;
  for (const Script::Step& step : script.steps) {
    const std::vector<TaskPtr>& tasks = step.tasks[crew_index];
    if (tasks.empty()) continue;
    if (crew.size == 1 || step.is_shared || last_was_shared) crew.meet();
    last_was_shared = step.is_shared;
    if (!step.is_shared && worker.thread != 0) continue;
    if (step.is_work && crew.is_stopping) continue;
    worker.threads = step.is_shared ? crew.size : 1;
    run_tasks(tasks, worker);
  }
}

}  // namespace

std::vector<BadIndex> Executor::run(Script& script, const Frame& frame, Workers& workers,
                                    const std::atomic<bool>& stop_request) {
  prepare(script, frame, stop_request);
  workers.run([&script, this](int core) {
    const int crew = script.division.seats[core].crew;
    if (crew >= 0) run_steps(script, crew, workers_[core]);
  });

  std::vector<BadIndex> bad_indices;
  for (size_t core = 0; core < script.division.seats.size(); ++core) {
    const Worker& worker = workers_[core];
    if (worker.failure) std::rethrow_exception(worker.failure);
    bad_indices.insert(bad_indices.end(), worker.bad_indices.begin(), worker.bad_indices.end());
  }
  return bad_indices;
}

void Executor::prepare(Script& script, const Frame& frame, const std::atomic<bool>& stop_request) {
  const std::vector<Division::Seat>& seats = script.division.seats;
  while (workers_.size() < seats.size()) workers_.emplace_back();
  for (size_t core = 0; core < seats.size(); ++core) {
    Worker& worker = workers_[core];
    worker.bad_indices.clear();
    worker.failure = nullptr;
    if (seats[core].crew < 0) continue;
    Crew& crew = script.crews[seats[core].crew];
    worker.frame = &frame;
    worker.crew = &crew;
    worker.thread = seats[core].thread;
    reserve(worker.scratch, script.scratch_bytes);
    if (worker.thread != 0) continue;
    reserve(worker.shared_scratch, script.shared_scratch_bytes);
    crew.shared_scratch = worker.shared_scratch.data();
    crew.stop_request = &stop_request;
    crew.is_stopping = false;
    crew.progress.set(0);
  }
}

}  // namespace shardwise::cpu
