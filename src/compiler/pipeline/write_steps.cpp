#include "compiler/pipeline/write_steps.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/lists.h"
#include "mesh/stages.h"

namespace shardwise::compiler {
namespace {

using Step = Pipeline::Step;

class StepWriter {
 public:
  StepWriter(const Pipeline& pipeline, const std::vector<TaskRun>& runs, const PipelineCosts& costs)
      : pipeline_(pipeline),
        runs_(runs),
        costs_(costs),
        incoming_(pipeline.tasks.size()),
        outgoing_(pipeline.tasks.size()),
        overwritten_(pipeline.tasks.size()),
        writes_left_(pipeline.transfers.size()) {
    std::vector<int64_t> run_counts(pipeline.tasks.size());
    for (const TaskRun& run : runs) ++run_counts[run.task];
    std::vector<std::vector<int>> senders(pipeline.buffers.size());
    std::vector<int> bringers(pipeline.buffers.size(), -1);
    for (int index = 0; index < std::ssize(pipeline.transfers); ++index) {
      for (const int buffer : pipeline.transfers[index].reads) senders[buffer].push_back(index);
      for (const int buffer : pipeline.transfers[index].writes) bringers[buffer] = index;
    }
    for (size_t index = 0; index < pipeline.tasks.size(); ++index) {
      const Pipeline::Task& task = pipeline.tasks[index];
      for (const int buffer : task.reads) {
        if (buffer != Pipeline::kPacked && bringers[buffer] >= 0) {
          add_once(incoming_[index], bringers[buffer]);
        }
      }
      for (size_t i = 0; i < task.writes.size(); ++i) {
        for (const int transfer : senders[task.writes[i]]) add_once(outgoing_[index], transfer);
        const std::optional<int>& donor = task.program->outputs[i].donor;
        if (donor) overwritten_[index] = united(overwritten_[index], senders[task.reads[*donor]]);
      }
      for (const int transfer : outgoing_[index]) writes_left_[transfer] += run_counts[index];
    }
  }

  std::vector<Step> run() {
    const std::vector<double> begins = begin_times();
    std::vector<size_t> order(runs_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](size_t index) { return begins[index]; });

    free_at_.assign(stage_count(pipeline_.mesh), 0);
    departing_.resize(free_at_.size());
    is_under_way_.assign(slot_count(), false);
    for (int transfer = 0; transfer < std::ssize(writes_left_); ++transfer) {
      if (writes_left_[transfer] == 0) send(transfer, -1);
    }
    for (const size_t index : order) take(runs_[index], begins[index]);
    for (int transfer = 0; transfer < std::ssize(writes_left_); ++transfer) arrive(transfer, -1);
    for (const std::vector<Departure>& pending : departing_) {
      for (const Departure& departure : pending) steps_.push_back(departure.step);
    }
    return std::move(steps_);
  }

 private:
  struct Departure {
    Step step;
    double time = 0;
  };

  // The microbatch of a transfer that goes with a run of that microbatch.
  int microbatch_of(int transfer, int microbatch) const {
    const int buffer = pipeline_.transfers[transfer].reads[0];
    return pipeline_.buffers[buffer].is_per_microbatch ? microbatch : -1;
  }

  size_t slot_count() const { return pipeline_.transfers.size() * (pipeline_.microbatches + 1); }
  size_t slot(int transfer, int microbatch) const {
    return transfer * (pipeline_.microbatches + 1) + microbatch_of(transfer, microbatch) + 1;
  }

  std::vector<double> begin_times() const {
    std::vector<double> now(stage_count(pipeline_.mesh));
    std::vector<double> written(slot_count());
    std::vector<double> begins;
    for (const TaskRun& run : runs_) {
      double& time = now[pipeline_.tasks[run.task].stage];
      for (const int transfer : incoming_[run.task]) {
        time = std::max(time, written[slot(transfer, run.microbatch)] + costs_.transfers[transfer]);
      }
      begins.push_back(time);
      time += costs_.tasks[run.task];
      for (const int transfer : outgoing_[run.task]) written[slot(transfer, run.microbatch)] = time;
    }
    return begins;
  }

  void send(int index, int microbatch) {
    const Pipeline::Transfer& transfer = pipeline_.transfers[index];
    const int own = microbatch_of(index, microbatch);
    steps_.push_back({Step::Kind::Send, index, own});
    is_under_way_[slot(index, microbatch)] = true;
    const double begin = std::max(free_at_[transfer.from_stage], free_at_[transfer.to_stage]);
    departing_[transfer.from_stage].push_back(
        {{Step::Kind::Departure, index, own}, begin + costs_.transfers[index]});
  }

  void arrive(int transfer, int microbatch) {
    if (!is_under_way_[slot(transfer, microbatch)]) return;
    is_under_way_[slot(transfer, microbatch)] = false;
    steps_.push_back({Step::Kind::Arrival, transfer, microbatch_of(transfer, microbatch)});
  }

  void take(const TaskRun& run, double begin) {
    const int stage = pipeline_.tasks[run.task].stage;
    for (const int transfer : incoming_[run.task]) arrive(transfer, run.microbatch);
    std::erase_if(departing_[stage], [&](const Departure& departure) {
      const bool is_due =
          departure.time <= begin || contains(overwritten_[run.task], departure.step.index);
      if (is_due) steps_.push_back(departure.step);
      return is_due;
    });
    steps_.push_back({Step::Kind::Run, run.task, run.microbatch, run.trip});
    free_at_[stage] = begin + costs_.tasks[run.task];
    for (const int transfer : outgoing_[run.task]) {
      if (--writes_left_[transfer] == 0 || microbatch_of(transfer, run.microbatch) >= 0) {
        send(transfer, run.microbatch);
      }
    }
  }

  const Pipeline& pipeline_;
  const std::vector<TaskRun>& runs_;
  const PipelineCosts& costs_;
  std::vector<std::vector<int>> incoming_;  // transfers, by task
  std::vector<std::vector<int>> outgoing_;
  std::vector<std::vector<int>> overwritten_;  // those that read one of its donors
  std::vector<int64_t> writes_left_;           // by transfer: runs of the tasks that write it
  std::vector<double> free_at_;                // by stage
  std::vector<std::vector<Departure>> departing_;
  std::vector<bool> is_under_way_;
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Pipeline::Step> write_steps(const Pipeline& pipeline, const std::vector<TaskRun>& runs,
                                        const PipelineCosts& costs) {
  return StepWriter(pipeline, runs, costs).run();
}

}  // namespace shardwise::compiler
