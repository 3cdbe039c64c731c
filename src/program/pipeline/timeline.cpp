#include "program/pipeline/timeline.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "base/dtype.h"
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
  if (rates.shares_cores()) return copy_seconds(rates, bytes);
  return are_on_other_hosts(rates, stages[transfer.from_stage], stages[transfer.to_stage])
             ? rates.inter_host_latency + bytes / rates.inter_host
             : rates.intra_host_latency + bytes / rates.intra_host;
}

}  // namespace

PipelineCosts costs_of(const Pipeline& pipeline, const Rates& rates) {
  PipelineCosts costs;
  CostModel model(rates);
  std::unordered_map<const Program*, double> known;
  for (const Pipeline::Task& task : pipeline.tasks) {
    const auto [entry, is_new] = known.try_emplace(task.program.get());
    if (is_new) entry->second = model.simulate(*task.program).seconds;
    costs.tasks.push_back(entry->second);
  }
  std::vector<Mesh> stages;
  for (int stage = 0; stage < stage_count(pipeline.mesh); ++stage) {
    stages.push_back(stage_of(pipeline.mesh, stage));
  }
  for (const Pipeline::Transfer& transfer : pipeline.transfers) {
    costs.transfers.push_back(transfer_seconds(pipeline, transfer, stages, rates));
  }
  return costs;
}

double PipelineTimeline::idle_share() const {
  if (seconds <= 0) return 0;
  const double worked = std::accumulate(busy.begin(), busy.end(), 0.0);
  return std::max(1 - worked / (seconds * static_cast<double>(busy.size())), 0.0);
}

PipelineTimeline simulate(const Pipeline& pipeline, const PipelineCosts& costs) {
  PipelineTimeline timeline{.busy = std::vector<double>(stage_count(pipeline.mesh))};
  std::vector<double> now(timeline.busy.size());
  std::map<std::pair<int, int>, double> link_free;
  const int64_t each = pipeline.microbatches + 1;
  std::vector<double> arrivals(pipeline.transfers.size() * each);
  for (const Pipeline::Step& step : pipeline.steps) {
    PipelineTimeline::Span& span = timeline.steps.emplace_back();
    if (step.kind == StepKind::Run) {
      const int stage = pipeline.tasks[step.index].stage;
      span = {now[stage], now[stage] + costs.tasks[step.index]};
      now[stage] = span.end;
      timeline.busy[stage] += costs.tasks[step.index];
      continue;
    }
    const Pipeline::Transfer& transfer = pipeline.transfers[step.index];
    double& arrival = arrivals[step.index * each + step.microbatch + 1];
    if (step.kind == StepKind::Send) {
      double& free = link_free[{transfer.from_stage, transfer.to_stage}];
      span.begin = std::max({now[transfer.from_stage], now[transfer.to_stage], free});
      span.end = arrival = free = span.begin + costs.transfers[step.index];
      continue;
    }
    double& waiter = now[step.kind == StepKind::Arrival ? transfer.to_stage : transfer.from_stage];
    span = {waiter, std::max(waiter, arrival)};
    waiter = span.end;
  }
  timeline.seconds = std::ranges::max(now);
  return timeline;
}

PipelineTimeline simulate(const Pipeline& pipeline, const Rates& rates) {
  const PipelineCosts costs = costs_of(pipeline, rates);
  return simulate(pipeline, costs);
}

}  // namespace shardwise
