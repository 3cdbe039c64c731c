#include "compiler/pipeline/schedules.h"

#include <algorithm>
#include <map>

#include "base/lists.h"

namespace shardwise::compiler {
namespace {

using Kind = Pipeline::Task::Kind;

// Whether a microbatch goes up the model's chunks, and then down.
bool is_regular(const std::vector<TaskOutline>& tasks, int segment, int model_chunks) {
  const TaskOutline* last = nullptr;
  for (const TaskOutline& task : tasks) {
    if (task.segment != segment || task.kind == Kind::WeightGradient) continue;
    if (task.chunk >= model_chunks) return false;
    const bool goes_on =
        last == nullptr || last->loop != task.loop ||
        (task.kind == Kind::Backward ? task.chunk < last->chunk : task.chunk > last->chunk);
    if (!goes_on) return false;
    last = &task;
  }
  return true;
}

// Gives each run the tick at which it would begin if every pass through a chunk took one. Each
// schedule is such a clock, and sorting by it gives the lists.
class Clock {
 public:
  Clock(Schedule schedule, int64_t chunks, int64_t period, int64_t microbatches)
      : schedule_(schedule),
        stages_(period),
        rounds_(ceil_div(chunks, period)),
        microbatches_(microbatches),
        groups_(rounds_ > 1 ? std::max<int64_t>(microbatches / period, 1) : 1),
        group_size_(std::max(ceil_div(microbatches, groups_), period)) {}

  // Ticks are doubled, to leave room for a weight gradient.
  int64_t tick(const TaskOutline& task, int64_t microbatch) const {
    const int64_t round = task.chunk / stages_;
    const int64_t rank = task.chunk % stages_;
    if (task.kind == Kind::WeightGradient) {
      // Each stage puts its weight gradients off until it holds as much as the first does.
      return 2 * (backward(round, rank, microbatch) + 2 * rank) + 1;
    }
    return 2 * (task.kind == Kind::Backward ? backward(round, rank, microbatch)
                                            : slot(round, microbatch) + lead() * rank);
  }

 private:
  // When chunks are interleaved, stages run further ahead, so that transfers hide behind work.
  int64_t lead() const { return rounds_ > 1 ? 2 : 1; }

  // A group of microbatches goes through one round of chunks before the next round begins.
  int64_t slot(int64_t round, int64_t microbatch) const {
    const int64_t group = ((microbatch + 1) * groups_ - 1) / microbatches_;
    const int64_t place = microbatch - group * microbatches_ / groups_;
    return 2 * ((group * rounds_ + round) * group_size_ + place);
  }

  int64_t backward(int64_t round, int64_t rank, int64_t microbatch) const {
    const int64_t delay = schedule_ == Schedule::GPipe ? 2 * groups_ * rounds_ * group_size_
                                                       : 2 * (rounds_ - 1) * group_size_;
    return slot(rounds_ - 1 - round, microbatch) + delay + lead() * (2 * (stages_ - 1) - rank) + 1;
  }

  Schedule schedule_;
  int64_t stages_;
  int64_t rounds_;
  int64_t microbatches_;
  int64_t groups_;
  int64_t group_size_;
};

// By microbatch: its runs, in order.
using Ways = std::vector<std::vector<TaskRun>>;

std::vector<TaskRun> by_clock(const Ways& ways, const std::vector<TaskOutline>& tasks,
                              const Clock& clock) {
  std::vector<TaskRun> runs;
  for (const std::vector<TaskRun>& way : ways) append(runs, way);
  std::ranges::stable_sort(
      runs, {}, [&](const TaskRun& run) { return clock.tick(tasks[run.task], run.microbatch); });
  return runs;
}

// For any other way through the stages. The run that can begin first goes next, and of equals that
// of the oldest microbatch. Except under GPipe, about half as many are under way as a microbatch
// has tasks, which is what 1F1B comes to.
std::vector<TaskRun> oldest_first(const Ways& ways, const std::vector<TaskOutline>& tasks,
                                  const FlatGraph& flat, Schedule schedule) {
  struct Progress {
    size_t done = 0;
    double time = 0;
  };
  std::vector<double> seconds;
  for (const TaskOutline& task : tasks) {
    double& sum = seconds.emplace_back();
    for (const ir::NodeId id : task.nodes) sum += flat.nodes[id].seconds;
  }
  std::vector<TaskRun> runs;
  std::map<int, double> free_at;         // by stage
  std::map<size_t, Progress> under_way;  // by microbatch
  for (size_t next = 0; next < ways.size() || !under_way.empty();) {
    if (next < ways.size() &&
        (schedule == Schedule::GPipe || under_way.size() <= ways[next].size() / 2)) {
      if (!ways[next].empty()) under_way[next] = {};
      ++next;
      continue;
    }
    const auto begin_of = [&](const auto& entry) {
      const TaskRun& run = ways[entry.first][entry.second.done];
      return std::max(entry.second.time, free_at[tasks[run.task].stage]);
    };
    const auto chosen = std::ranges::min_element(under_way, {}, begin_of);
    auto& [microbatch, progress] = *chosen;
    const TaskRun& run = runs.emplace_back(ways[microbatch][progress.done]);
    free_at[tasks[run.task].stage] = progress.time = begin_of(*chosen) + seconds[run.task];
    if (++progress.done == ways[microbatch].size()) under_way.erase(chosen);
  }
  return runs;
}

}  // namespace

std::vector<TaskRun> order_runs(const FlatGraph& flat, const Assignment& assignment,
                                const std::vector<TaskOutline>& tasks, Schedule schedule) {
  std::vector<int> stages = assignment.stages;
  stages.resize(std::max(assignment.model_chunks, 1));
  const std::optional<int> period = period_of(stages);

  std::vector<TaskRun> runs;
  for (int first = 0; first < std::ssize(tasks);) {
    if (tasks[first].loop == FlatGraph::kNoLoop) {
      runs.push_back({first++});
      continue;
    }
    const int segment = tasks[first].segment;
    Ways ways;
    for (; first < std::ssize(tasks) && tasks[first].segment == segment; ++first) {
      const FlatGraph::Loop& loop = flat.loops[tasks[first].loop];
      ways.resize(std::max<size_t>(ways.size(), loop.first_microbatch + loop.trips));
      for (int trip = 0; trip < loop.trips; ++trip) {
        const int microbatch = static_cast<int>(loop.first_microbatch) + trip;
        ways[microbatch].push_back({first, microbatch, trip});
      }
    }
    if (period && is_regular(tasks, segment, assignment.model_chunks)) {
      append(runs,
             by_clock(ways, tasks, Clock(schedule, std::ssize(stages), *period, std::ssize(ways))));
    } else {
      append(runs, oldest_first(ways, tasks, flat, schedule));
    }
  }
  return runs;
}

std::vector<int64_t> microbatches_in_flight(Schedule schedule, int stages, int rounds,
                                            int64_t microbatches) {
  std::vector<int64_t> counts;
  for (int rank = 0; rank < stages; ++rank) {
    int64_t count = rounds > 1 ? stages + (stages - 1 - 2 * rank) / rounds : stages - rank;
    if (schedule == Schedule::ZeroBubble) count = std::max<int64_t>(count, stages);
    if (schedule == Schedule::GPipe && (rank + 1 < stages || rounds > 1)) count = microbatches;
    counts.push_back(std::clamp<int64_t>(count, 1, microbatches));
  }
  return counts;
}

}  // namespace shardwise::compiler
