#include "backends/cpu/run/task.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "backends/cpu/exchange/progress_thread.h"
#include "backends/cpu/exchange/ragged.h"
#include "runtime/counters.h"

namespace shardwise::cpu {
namespace {

template <class Action>
TaskPtr task_of(Action action) {
  class ActionTask final : public Task {
   public:
    explicit ActionTask(Action action) : action_(std::move(action)) {}
    void run(Worker& worker) const override { action_(worker); }

   private:
    Action action_;
  };
  return std::make_unique<ActionTask>(std::move(action));
}

class KernelTask final : public Task {
 public:
  KernelTask(KernelPtr kernel, const Binding& binding, ir::NodeId node, int position,
             std::optional<int64_t> scratch_offset)
      : kernel_(std::move(kernel)),
        operand_count_(binding.operands.size()),
        origin_(binding.node()),
        node_(node),
        scratch_offset_(scratch_offset) {
    this->position = position;
    addresses_.reserve(binding.operands.size() + binding.results.size());
    for (const LocalView& view : binding.operands) addresses_.push_back(Address::of(view));
    for (const LocalView& view : binding.results) addresses_.push_back(Address::of(view));
  }

  void run(Worker& worker) const override {
    if (worker.pointers.size() < addresses_.size()) worker.pointers.resize(addresses_.size());
    std::byte** pointers = worker.pointers.data();
    for (size_t i = 0; i < addresses_.size(); ++i) {
      pointers[i] = worker.frame->at(addresses_[i], *position);
    }
    worker.node = node_;
    worker.origin = &origin_;
    std::byte* shared_scratch = scratch_offset_
                                    ? worker.frame->arenas[*position].data() + *scratch_offset_
                                    : worker.team->shared_scratch;
    kernel_->run({.operands = {pointers, operand_count_},
                  .results = {pointers + operand_count_, addresses_.size() - operand_count_},
                  .thread = worker.thread,
                  .team = worker,
                  .scratch = worker.scratch.data(),
                  .shared_scratch = shared_scratch,
                  .offer = worker.others.empty() ? nullptr : &worker.offer});
  }

 private:
  KernelPtr kernel_;
  std::vector<Address> addresses_;  // operands, then results
  size_t operand_count_;
  const ir::Node& origin_;
  ir::NodeId node_;
  std::optional<int64_t> scratch_offset_;
};

}  // namespace

void TeamState::arrive_and_wait(const Worker* thief) {
  const auto sample = [&] { is_stopping = stop_request->load(std::memory_order_relaxed); };
  const auto wait = [&](Progress& rounds, int64_t value) {
    thief != nullptr ? steal_until(rounds, value, thief->others, thief->scratch.data())
                     : rounds.wait_for(value);
  };
  size == 1 ? sample() : barrier.arrive_and_wait(size, sample, wait);
}

void Worker::barrier() {
  if (threads > 1) team->arrive_and_wait();
}

void Worker::report_bad_index(int64_t index, int64_t length) {
  const BadIndex met{node, index, length, origin};
  const auto smallest = std::find_if(bad_indices.rbegin(), bad_indices.rend(),
                                     [&](const BadIndex& bad) { return bad.origin == origin; });
  if (smallest == bad_indices.rend()) {
    bad_indices.push_back(met);
  } else if (std::tie(index, length) < std::tie(smallest->index, smallest->length)) {
    *smallest = met;
  }
}

TaskPtr kernel_task(KernelPtr kernel, const Binding& binding, ir::NodeId node, int position,
                    std::optional<int64_t> scratch_offset) {
  return std::make_unique<KernelTask>(std::move(kernel), binding, node, position, scratch_offset);
}

TaskPtr pull_task(Pull pull) {
  return task_of([pull = std::move(pull)](Worker& worker) {
    pull.run(*worker.frame, worker.thread, worker.threads, worker.terms);
  });
}

TaskPtr metered(TaskPtr pull, int64_t bytes) {
  return task_of([pull = std::move(pull), bytes](Worker& worker) {
    pull->run(worker);
    if (worker.thread == 0) counters().bytes_exchanged += bytes;
  });
}

TaskPtr fill_task(const RaggedExchange& exchange, int position) {
  return task_of([&exchange, position](Worker& worker) {
    exchange.fill(*worker.frame, position, worker.thread, worker.threads, worker.covered_rows);
  });
}

TaskPtr pull_task(const RaggedExchange& exchange, int position, std::vector<int> sources) {
  return task_of([&exchange, position, sources = std::move(sources)](Worker& worker) {
    exchange.pull(*worker.frame, position, sources, worker.thread, worker.threads);
    if (worker.thread != 0) return;
    counters().bytes_exchanged += exchange.bytes_received(*worker.frame, position);
  });
}

RemoteTasks remote_tasks(std::unique_ptr<RemoteTransfer> remote, int teams) {
  struct Shared {
    std::unique_ptr<RemoteTransfer> remote;
    std::atomic<int64_t> arrivals = 0;
    std::vector<int64_t> runs;  // by team
  };
  const auto shared = std::make_shared<Shared>();
  shared->remote = std::move(remote);
  shared->runs.resize(teams);
  RemoteTasks tasks;
  for (int team = 0; team < teams; ++team) {
    tasks.starts.push_back(task_of([shared, teams](Worker& worker) {
      if (++shared->arrivals % teams == 0) {
        ProgressThread::instance().start(*shared->remote, *worker.frame);
      }
    }));
    tasks.waits.push_back(task_of([shared, team](Worker& /*worker*/) {
      ProgressThread::instance().wait(*shared->remote, ++shared->runs[team]);
    }));
  }
  return tasks;
}

TaskPtr signal_task() {
  return task_of([](Worker& worker) {
    Progress& progress = worker.team->progress;
    progress.set(progress.value() + 1);
  });
}

TaskPtr await_task(std::vector<Progress*> others, int64_t lag) {
  return task_of([others = std::move(others), lag](Worker& worker) {
    const int64_t count = worker.team->progress.value() - lag;
    for (Progress* other : others) steal_until(*other, count, worker.others, worker.scratch.data());
  });
}

}  // namespace shardwise::cpu
