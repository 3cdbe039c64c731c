#include "program/pipeline/timeline.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/dtype.h"
#include "base/job.h"
#include "mesh/residence.h"
#include "mesh/stages.h"
#include "program/cost.h"

namespace shardwise {
namespace {

using StepKind = Pipeline::Step::Kind;

int64_t host_of(const Rates& rates, int device) {
  return rates.hosts.empty() ? device / rates.devices_per_host : rates.hosts.at(device);
}

bool are_on_other_hosts(const Rates& rates, const Mesh& from, const Mesh& to) {
  return !std::ranges::equal(from.devices(), to.devices(),
                             [&](int a, int b) { return host_of(rates, a) == host_of(rates, b); });
}

double transfer_seconds(const Pipeline& pipeline, const Pipeline::Transfer& transfer,
                        const std::vector<Mesh>& stages, const Rates& rates) {
  double bytes = 0;
  for (const int index : transfer.reads) {
    const Pipeline::Buffer& buffer = pipeline.buffers[index];
    bytes += static_cast<double>(buffer.layout.largest_box()) * size_of(buffer.type.dtype);
  }
  const Mesh& from = stages[transfer.from_stage];
  const Mesh& to = stages[transfer.to_stage];
  if (rates.shares_cores()) {
    // One thread of a process moves the messages of all its devices.
    const std::vector<int> senders = processes_of(from);
    const double all = bytes * pipeline.stage_mesh.size();
    return senders == processes_of(to)
               ? copy_seconds(rates, all / rates.cores.count)
               : rates.inter_host_latency +
                     all / static_cast<double>(senders.size()) / rates.inter_host;
  }
  return are_on_other_hosts(rates, from, to) ? rates.inter_host_latency + bytes / rates.inter_host
                                             : rates.intra_host_latency + bytes / rates.intra_host;
}

// The part of a job's cores that so many of its processes have.
Rates rates_for(Rates rates, size_t processes) {
  const int count = std::max(rates.cores.count / process_count(), 1) * static_cast<int>(processes);
  rates.cores.total_bandwidth *= static_cast<double>(count) / rates.cores.count;
  rates.cores.count = count;
  return rates;
}

// The time of each stage or, where stages share cores, of each process.
class Clocks {
 public:
  Clocks(int stages, std::vector<std::vector<int>> processes) : of_stage_(std::move(processes)) {
    for (int stage = static_cast<int>(of_stage_.size()); stage < stages; ++stage) {
      of_stage_.push_back({stage});
    }
    std::set<int> all;
    for (const std::vector<int>& clocks : of_stage_) all.insert(clocks.begin(), clocks.end());
    count_ = static_cast<double>(all.size());
    times_.resize(*all.rbegin() + 1);
  }

  double now(int stage) const {
    double latest = 0;
    for (const int clock : of_stage_[stage]) latest = std::max(latest, times_[clock]);
    return latest;
  }

  // Holds the stage up until `end`, if that is later.
  PipelineTimeline::Span advance(int stage, double end) {
    const double begin = now(stage);
    for (const int clock : of_stage_[stage]) times_[clock] = std::max(begin, end);
    return {begin, std::max(begin, end)};
  }

  bool take_turns(int stage, int other) const { return of_stage_[stage] == of_stage_[other]; }
  double share_of(int stage) const { return static_cast<double>(of_stage_[stage].size()) / count_; }
  double latest() const { return std::ranges::max(times_); }

 private:
  std::vector<std::vector<int>> of_stage_;
  std::vector<double> times_;
  double count_ = 0;
};

}  // namespace

PipelineCosts costs_of(const Pipeline& pipeline, const Rates& rates) {
  PipelineCosts costs{.latency = rates.inter_host_latency};
  std::vector<Mesh> stages;
  for (int stage = 0; stage < stage_count(pipeline.mesh); ++stage) {
    stages.push_back(stage_of(pipeline.mesh, stage));
    if (rates.shares_cores()) costs.processes.push_back(processes_of(stages.back()));
  }
  std::map<size_t, CostModel> models;  // by the number of processes
  const auto model_of = [&](int stage) -> CostModel& {
    const size_t count = rates.shares_cores() ? costs.processes[stage].size() : 0;
    if (!models.contains(count)) models.emplace(count, count > 0 ? rates_for(rates, count) : rates);
    return models.at(count);
  };
  std::map<std::pair<const Program*, const CostModel*>, Timeline> known;
  for (const Pipeline::Task& task : pipeline.tasks) {
    CostModel& model = model_of(task.stage);
    const auto [entry, is_new] = known.try_emplace({task.program.get(), &model});
    if (is_new) entry->second = model.simulate(*task.program);
    costs.tasks.push_back(entry->second.seconds);
    costs.exchanges.push_back(entry->second.exchange_seconds);
  }
  for (const Pipeline::Transfer& transfer : pipeline.transfers) {
    costs.transfers.push_back(
        transfer_seconds(pipeline, transfer, stages, model_of(transfer.to_stage).rates()));
  }
  return costs;
}

double PipelineTimeline::idle_share() const {
  return seconds > 0 ? std::max(1 - worked_seconds / seconds, 0.0) : 0;
}

PipelineTimeline simulate(const Pipeline& pipeline, const PipelineCosts& costs) {
  PipelineTimeline timeline{.busy = std::vector<double>(stage_count(pipeline.mesh))};
  timeline.steps.reserve(pipeline.steps.size());
  Clocks clocks(stage_count(pipeline.mesh), costs.processes);
  const auto work = [&](int stage, double seconds) {
    timeline.worked_seconds += clocks.share_of(stage) * seconds;
    return clocks.advance(stage, clocks.now(stage) + seconds);
  };
  std::map<std::pair<int, int>, double> link_free;
  const int64_t each = pipeline.microbatches + 1;
  std::vector<double> arrivals(pipeline.transfers.size() * each);
  for (const Pipeline::Step& step : pipeline.steps) {
    PipelineTimeline::Span& span = timeline.steps.emplace_back();
    if (step.kind == StepKind::Run) {
      const int stage = pipeline.tasks[step.index].stage;
      span = work(stage, costs.tasks[step.index]);
      timeline.busy[stage] += costs.tasks[step.index];
      timeline.exchange_seconds += clocks.share_of(stage) * costs.exchanges[step.index];
      continue;
    }
    const int from = pipeline.transfers[step.index].from_stage;
    const int to = pipeline.transfers[step.index].to_stage;
    double& arrival = arrivals[step.index * each + step.microbatch + 1];
    const double seconds = costs.transfers[step.index];
    const bool is_apart = !clocks.take_turns(from, to);
    const double copying = is_apart && !costs.processes.empty() ? seconds - costs.latency : 0;
    if (step.kind == StepKind::Arrival) {
      span = clocks.advance(to, std::max(arrival, clocks.now(to) + copying));
    } else if (step.kind != StepKind::Send) {
      span = clocks.advance(from, arrival);
    } else if (!is_apart) {
      span = work(to, seconds);
    } else {
      double& free = link_free[{from, to}];
      span.begin = std::max({clocks.now(from), clocks.now(to), free});
      span.end = arrival = free = span.begin + seconds;
      clocks.advance(from, clocks.now(from) + copying);
    }
  }
  timeline.seconds = clocks.latest();
  return timeline;
}

}  // namespace shardwise
