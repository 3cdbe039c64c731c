#include "backends/cpu/run/executor.h"

#include <algorithm>
#include <span>
#include <utility>

#include "backends/cpu/run/activities.h"
#include "backends/cpu/run/timings.h"

namespace shardwise::cpu {
namespace {

// A waiting core looks for work at so many of the next ones.
constexpr size_t kMostVictims = 7;

void reserve(HostBlock& block, int64_t bytes) {
  if (block.data() != nullptr && block.size() >= bytes) return;
  block = {};
  block = HostBlock(bytes);
}

// A thread that failed must still give its signals, or others would wait for ever.
template <class Action>
void attempt(Worker& worker, const Action& action) {
  try {
    action();
  } catch (...) {
    if (!worker.failure) worker.failure = std::current_exception();
  }
}

void report(Worker& worker) {
  if (worker.spans.empty()) return;
  attempt(worker, [&] { report_spans(worker.spans); });
  worker.spans.clear();
}

// Runs a task and records its span, from when the team's first thread starts until all have
// finished.
void run_timed(const Task& task, Worker& worker) {
  constexpr size_t kSpansPerReport = 4096;
  constexpr int64_t kLongestDelay = 10'000'000;  // an interrupted profile lacks about this much
  const int64_t begin = now_in_nanoseconds();
  attempt(worker, [&] { task.run(worker); });
  if (worker.threads > 1) worker.team->arrive_and_wait(&worker);
  if (worker.thread != 0) return;
  attempt(worker, [&] {
    worker.spans.push_back({task.activity, task.device, begin, now_in_nanoseconds()});
  });
  const std::vector<Span>& spans = worker.spans;
  const bool is_late = !spans.empty() && spans.back().end - spans.front().begin > kLongestDelay;
  if (is_late || spans.size() >= kSpansPerReport) report(worker);
}

// One thread's way through a bound program. A team passes a barrier before and after each step that
// its threads share. Its first thread runs the other steps alone.
class Walk {
 public:
  Walk(int team_index, Worker& worker, bool is_timed)
      : team_index_(team_index), team_(*worker.team), worker_(worker), is_timed_(is_timed) {}

  void run(const BoundProgram& bound) {
    position_ = bound.positions[bound.teams.positions[team_index_].begin];
    const bool is_done = take_steps(bound.steps);
    // A team that leaves early counts as having given all its signals, so that no other waits for
    // it. So does a team that read a loop's condition, since a team that was stopping may have left
    // that unfinished.
    if ((!is_done || has_read_condition_) && worker_.thread == 0) team_.progress.set(INT64_MAX);
    report(worker_);
  }

 private:
  // A loop may have any number of trips, so skipping its work is not enough to stop it soon.
  static constexpr int kTripsBetweenBarriers = 1024;

  // Returns false if the team has stopped inside a loop.
  bool take_steps(std::span<const BoundProgram::Step> steps) {
    for (size_t i = 0; i < steps.size(); i += 1 + steps[i].body_steps) {
      const BoundProgram::Step& step = steps[i];
      take(step);
      const auto body = steps.subspan(i + 1, step.body_steps);
      for (int64_t trip = 0; trip < step.trips; ++trip) {
        if (!take_steps(body) || must_stop()) return false;
      }
      while (!step.conditions.empty() && is_true(step.conditions[team_index_])) {
        if (team_.is_stopping || !take_steps(body)) return false;
      }
    }
    return true;
  }

  void take(const BoundProgram::Step& step) {
    const std::vector<TaskPtr>& tasks = step.tasks[team_index_];
    if (tasks.empty()) return;
    if (team_.size == 1 || step.is_shared || last_was_shared_) team_.arrive_and_wait(&worker_);
    last_was_shared_ = step.is_shared;
    if (!step.is_shared && worker_.thread != 0) return;
    if (step.purpose.is_work() && team_.is_stopping) return;
    worker_.threads = step.is_shared ? team_.size : 1;
    for (const TaskPtr& task : tasks) {
      if (is_timed_ && task->activity) {
        run_timed(*task, worker_);
      } else {
        attempt(worker_, [&] { task->run(worker_); });
      }
    }
  }

  // Reads a loop's condition between two barriers: one after it is written, and one before any
  // thread overwrites it.
  bool is_true(const Address& condition) {
    has_read_condition_ = true;
    team_.arrive_and_wait();
    const bool value = *worker_.frame->at(condition, position_) != std::byte{0};
    team_.arrive_and_wait();
    return value;
  }

  bool must_stop() {
    if (++trips_ % kTripsBetweenBarriers != 0) return false;
    team_.arrive_and_wait();
    return team_.is_stopping;
  }

  int team_index_;
  TeamState& team_;
  Worker& worker_;
  bool is_timed_;
  int position_ = 0;  // of the team's first device
  bool last_was_shared_ = false;
  bool has_read_condition_ = false;
  int64_t trips_ = 0;  // of all loops
};

}  // namespace

std::vector<BadIndex> Executor::run(BoundProgram& bound, const Frame& frame, Workers& workers,
                                    const std::atomic<bool>& stop_request) {
  prepare(bound, frame, stop_request);
  is_timed_ = is_timing();
  if (is_timed_) name_tasks(bound);
  workers.run([&bound, this](int core) {
    const int team = bound.teams.seats[core].team;
    if (team >= 0) Walk(team, workers_[core], is_timed_).run(bound);
  });

  std::vector<BadIndex> bad_indices;
  for (size_t core = 0; core < bound.teams.seats.size(); ++core) {
    const Worker& worker = workers_[core];
    if (worker.failure) std::rethrow_exception(worker.failure);
    bad_indices.insert(bad_indices.end(), worker.bad_indices.begin(), worker.bad_indices.end());
  }
  return bad_indices;
}

void Executor::prepare(BoundProgram& bound, const Frame& frame,
                       const std::atomic<bool>& stop_request) {
  const std::vector<Teams::Seat>& seats = bound.teams.seats;
  while (workers_.size() < seats.size()) workers_.emplace_back();
  for (size_t core = 0; core < seats.size(); ++core) {
    Worker& worker = workers_[core];
    worker.bad_indices.clear();
    worker.failure = nullptr;
    if (seats[core].team < 0) continue;
    TeamState& team = bound.team_states[seats[core].team];
    worker.frame = &frame;
    worker.team = &team;
    worker.thread = seats[core].thread;
    reserve(worker.scratch, bound.scratch_bytes);
    worker.others.clear();
    for (size_t i = 1; i < std::min(seats.size(), kMostVictims + 1); ++i) {
      worker.others.push_back(&workers_[(core + i) % seats.size()].offer);
    }
    if (worker.thread != 0) continue;
    reserve(worker.shared_scratch, bound.shared_scratch_bytes);
    team.shared_scratch = worker.shared_scratch.data();
    team.stop_request = &stop_request;
    team.is_stopping = false;
    team.progress.set(0);
  }
}

}  // namespace shardwise::cpu
