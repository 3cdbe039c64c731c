#include "compiler/pipeline/schedules.h"

#include <algorithm>
#include <map>
#include <tuple>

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

}  // namespace

std::vector<TaskRun> order_runs(const FlatGraph& flat, const Assignment& assignment,
                                const std::vector<TaskOutline>& tasks, Schedule schedule) {
  std::vector<int> stages = assignment.stages;
  stages.resize(std::max(assignment.model_chunks, 1));
  const std::optional<int> period = period_of(stages);

  std::map<int, int64_t> microbatches;  // by segment
  for (const FlatGraph::Loop& loop : flat.loops) {
    microbatches[loop.segment] = loop.first_microbatch + loop.trips;
  }
  std::map<int, bool> are_regular;
  for (const auto& [segment, count] : microbatches) {
    are_regular[segment] = period && is_regular(tasks, segment, assignment.model_chunks);
  }
  std::vector<int> first_tasks(flat.loops.size(), -1);
  std::vector<int64_t> lengths(flat.segments);  // of a microbatch's way
  for (int index = 0; index < std::ssize(tasks); ++index) {
    const TaskOutline& task = tasks[index];
    if (task.loop == FlatGraph::kNoLoop) continue;
    if (first_tasks[task.loop] < 0) first_tasks[task.loop] = index;
    lengths[task.segment] =
        std::max<int64_t>(lengths[task.segment], index + 1 - first_tasks[task.loop]);
  }

  std::vector<std::tuple<int, int64_t, int, int, int>> ticks;
  for (int index = 0; index < std::ssize(tasks); ++index) {
    const TaskOutline& task = tasks[index];
    if (task.loop == FlatGraph::kNoLoop) {
      ticks.emplace_back(task.segment, 0, index, -1, 0);
      continue;
    }
    const FlatGraph::Loop& loop = flat.loops[task.loop];
    const int64_t count = microbatches[task.segment];
    const Clock clock(schedule, std::ssize(stages), period.value_or(1), count);
    // On any other way, microbatches follow each other at the pace at which stages come free.
    const int64_t step = index - first_tasks[task.loop];
    const int64_t pace = ceil_div(lengths[task.segment], period.value_or(1)) | 1;
    for (int trip = 0; trip < loop.trips; ++trip) {
      const int64_t microbatch = loop.first_microbatch + trip;
      const int64_t tick = are_regular[task.segment]     ? clock.tick(task, microbatch)
                           : schedule == Schedule::GPipe ? step * count + microbatch
                                                         : microbatch * pace + step;
      ticks.emplace_back(task.segment, tick, index, static_cast<int>(microbatch), trip);
    }
  }
  std::ranges::sort(ticks);
  std::vector<TaskRun> runs;
  runs.reserve(ticks.size());
  for (const auto& [segment, tick, task, microbatch, trip] : ticks) {
    runs.push_back({task, microbatch, trip});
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
