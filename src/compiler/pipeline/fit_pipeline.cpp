#include "compiler/pipeline/fit_pipeline.h"

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/debug.h"
#include "compiler/pipeline/assemble.h"
#include "compiler/pipeline/write_steps.h"
#include "compiler/scheduling/overlap.h"
#include "ir/verifier.h"

namespace shardwise::compiler {
namespace {

using Kind = Pipeline::Task::Kind;

// A ladder's savings are estimates, so the exact peak is taken again after each descent.
constexpr int kMostDescents = 6;

// What a task's Program may take, beside all else that its stage then holds.
int64_t room_of(const FittedPipeline& fitted, size_t task, int64_t limit) {
  return std::max<int64_t>(limit - bytes_beside(fitted.pipeline, fitted.memory, task), 0);
}

}  // namespace

std::shared_ptr<const Program> TaskCompiler::compile(const Digest& key,
                                                     const std::function<Unscheduled()>& make,
                                                     std::optional<int64_t> memory_limit,
                                                     bool may_recompute) {
  Hasher hasher;
  hasher.add(key.low).add(key.high).add(memory_limit.value_or(-1)).add(may_recompute);
  Entry& entry = known_[hasher.digest()];
  if (entry.program) return entry.program;
  Unscheduled task = make();
  after_pass("task", task.program.graph, ir::verify_partitioned);
  entry.bodies = task.bodies;
  return entry.program = std::make_shared<const Program>(
             fit(std::move(task), target_, memory_limit, may_recompute));
}

PipelineFitter::PipelineFitter(const FlatGraph& flat, const Units& units, Assignment assignment,
                               Schedule schedule, Mesh mesh, TaskCompiler& compiler)
    : flat_(flat),
      assignment_(std::move(assignment)),
      schedule_(schedule),
      mesh_(std::move(mesh)),
      compiler_(compiler),
      tasks_(with_hoisted_work(
          flat, form_tasks(flat, units, assignment_, schedule == Schedule::ZeroBubble))),
      runs_(order_runs(flat, assignment_, tasks_, schedule)),
      is_dropped_(flat.graph.value_count()),
      limits_(tasks_.size()),
      unlimited_(build()) {}

FittedPipeline PipelineFitter::build() const {
  const auto compile = [&](int task, const Digest& key, const std::function<Unscheduled()>& make) {
    return compiler_.compile(key, make, limits_[task].bytes, limits_[task].may_recompute);
  };
  FittedPipeline fitted{assemble(flat_, assignment_, tasks_,
                                 task_graphs(flat_, tasks_, is_dropped_), mesh_, compile)};
  Pipeline& pipeline = fitted.pipeline;
  for (const FlatGraph::Loop& loop : flat_.loops) {
    pipeline.schedule = schedule_;
    pipeline.microbatches = std::max(pipeline.microbatches, loop.first_microbatch + loop.trips);
  }
  const PipelineCosts costs =
      costs_of(pipeline, with_a_core_each(compiler_.target().rates, mesh_.size()));
  pipeline.steps = write_steps(pipeline, runs_, costs);
  fitted.memory = memory_of(pipeline);
  fitted.peak_bytes = peak_bytes(pipeline, fitted.memory, {});
  fitted.seconds = simulate(pipeline, costs).seconds;
  return fitted;
}

void PipelineFitter::limit_tasks(const FittedPipeline& fitted, int64_t limit, bool may_recompute) {
  for (size_t task = 0; task < tasks_.size(); ++task) {
    if (fitted.memory.task_peaks[task] <= limit) continue;
    limits_[task] = {room_of(fitted, task, limit), may_recompute};
  }
}

// The most runs of a forward task whose microbatch has yet to leave the chunk for good.
int64_t PipelineFitter::in_flight_of(int forward) const {
  const TaskOutline& own = tasks_[forward];
  const auto is_alike = [&](const TaskOutline& task) {
    return task.segment == own.segment && task.stage == own.stage &&
           (task.chunk == own.chunk || own.loop == FlatGraph::kNoLoop);
  };
  std::map<int, std::pair<size_t, size_t>> stays;  // by microbatch
  for (size_t index = 0; index < runs_.size(); ++index) {
    if (!is_alike(tasks_[runs_[index].task])) continue;
    stays.try_emplace(runs_[index].microbatch, index, index).first->second.second = index;
  }
  std::map<size_t, int> changes;
  for (const auto& [microbatch, stay] : stays) {
    ++changes[stay.first];
    --changes[stay.second + 1];
  }
  int64_t now = 0;
  int64_t most = 1;
  for (const auto& [index, change] : changes) most = std::max(most, now += change);
  return most;
}

// Each forward task of the stage saves its share of the excess. Returns whether any could.
bool PipelineFitter::drop_more(int stage, int64_t excess) {
  if (whole_graphs_.empty()) whole_graphs_ = task_graphs(flat_, tasks_, is_dropped_);
  std::vector<int> forwards;
  std::map<int, double> totals;  // by loop, since a microbatch is of one or the other
  for (int task = 0; task < std::ssize(tasks_); ++task) {
    if (tasks_[task].stage != stage || tasks_[task].kind != Kind::Forward) continue;
    const auto [entry, is_new] = descents_.try_emplace(task);
    Descent& descent = entry->second;
    if (is_new) {
      descent.ladder = residual_ladder(flat_, tasks_, whole_graphs_, task, in_flight_of(task));
    }
    if (descent.taken == descent.ladder.rungs.size()) continue;
    forwards.push_back(task);
    totals[tasks_[task].loop] += static_cast<double>(descent.ladder.bytes);
  }
  for (const int task : forwards) {
    auto& [ladder, taken] = descents_.at(task);
    const double share = static_cast<double>(ladder.bytes) / totals[tasks_[task].loop];
    const double wanted = static_cast<double>(taken > 0 ? ladder.rungs[taken - 1].saved : 0) +
                          share * static_cast<double>(excess);
    do {
      for (const ir::ValueId value : ladder.rungs[taken].dropped) is_dropped_[value] = true;
    } while (static_cast<double>(ladder.rungs[taken++].saved) < wanted &&
             taken < ladder.rungs.size());
  }
  return !forwards.empty();
}

FittedPipeline PipelineFitter::within(int64_t limit, bool may_recompute) {
  FittedPipeline best = unlimited_;
  if (best.peak_bytes <= limit) return best;
  const auto finished = [&] {
    const double added = total_flops(best.pipeline) - total_flops(unlimited_.pipeline);
    best.pipeline.recomputed_flops = std::max(added, 0.0);
    return std::move(best);
  };
  const auto keep_if_leaner = [&](const FittedPipeline& other) {
    if (other.peak_bytes < best.peak_bytes) best = other;
    return best.peak_bytes <= limit;
  };
  const bool may_be_enough = std::ranges::all_of(best.memory.stages, [&](const auto& stage) {
    return stage.peak_bytes - stage.arena_bytes <= limit;
  });
  if (may_be_enough || !may_recompute) {
    limit_tasks(unlimited_, limit, false);
    if (keep_if_leaner(build()) || !may_recompute) return finished();
    limits_.assign(tasks_.size(), {});
  }

  FittedPipeline last = unlimited_;
  for (int descent = 0; descent < kMostDescents; ++descent) {
    bool has_dropped = false;
    for (int stage = 0; stage < std::ssize(last.memory.stages); ++stage) {
      const int64_t excess = last.memory.stages[stage].peak_bytes - limit;
      if (excess <= 0) continue;
      has_dropped |= drop_more(stage, descent + 1 < kMostDescents ? excess : INT64_MAX);
    }
    if (!has_dropped) break;
    last = build();
    if (keep_if_leaner(last)) return finished();
  }
  // New Programs shift the transfers a little, so a second try takes up what that has changed.
  for (int attempt = 0; attempt < 2; ++attempt) {
    limit_tasks(last, limit, true);
    last = build();
    if (keep_if_leaner(last)) break;
  }
  return finished();
}

FittedPipeline PipelineFitter::with_more_overlap(FittedPipeline fitted, int64_t limit) {
  if (fitted.peak_bytes > limit) return fitted;
  // All tasks take the room that the fullest stage has, so that like ones stay alike.
  bool has_any = false;
  for (size_t task = 0; task < tasks_.size(); ++task) {
    const Program& program = *fitted.pipeline.tasks[task].program;
    if (limits_[task].bytes || !has_exchanges(program)) continue;
    const int64_t own = peak_bytes(program);
    limits_[task].bytes = own + std::min(limit - fitted.peak_bytes, own);
    has_any = true;
  }
  if (!has_any) return fitted;
  FittedPipeline other = build();
  other.pipeline.recomputed_flops = fitted.pipeline.recomputed_flops;
  return std::move(other.peak_bytes <= limit && other.seconds < fitted.seconds ? other : fitted);
}

}  // namespace shardwise::compiler
