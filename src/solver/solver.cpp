#include "solver/solver.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <limits>
#include <utility>

#include "solver/exact.h"
#include "solver/packed_model.h"
#include "solver/problem.h"
#include "solver/reduce.h"
#include "solver/searcher.h"

namespace shardwise::solver {
namespace {

constexpr double kWorkPerSecond = 1e9;
constexpr int64_t kExactWork = 50'000'000;

// The work of one lap. The searchers share the best answer between laps.
constexpr int64_t kLapWork = 20'000'000;
constexpr int64_t kLapWorkOfThreads = 80'000'000;

// Cycles to wait for a first answer that pays nothing forbidden, before others are considered.
constexpr int kPatienceForFirstAnswer = 12;

// When nothing fits, the search for the lowest peak halves its range this many times.
constexpr int kBisections = 8;

struct Stopped {};  // by the caller

// Holds the best answer to the problem as it was given, and tells the caller of it.
class Run {
 public:
  Run(const Problem& problem, const Options& options) : problem_(problem), options_(options) {}

  Solution solve() && {
    offer(leanest_choices(problem_));
    for (const std::vector<int>& hint : options_.hints) offer(hint);
    try {
      if (!best_.is_feasible && are_leanest_everywhere(problem_)) return std::move(best_);
      const double budget = std::min(options_.effort * kWorkPerSecond, 1e18);
      meet(problem_.usage_limit, budget);
      if (!best_.is_feasible) lower_the_peak(budget / 2 / kBisections);
      report();
    } catch (const Stopped&) {
      // The best so far stands.
    }
    return std::move(best_);
  }

 private:
  struct Outcome {
    double lower_bound = 0;  // of the model's cost
    bool is_proved = false;
    int64_t work = 0;
  };

  void offer(std::vector<int> choices) {
    const Evaluation found = evaluate(problem_, choices);
    if (!best_.choices.empty() && !found.is_better_than(evaluation_)) return;
    evaluation_ = found;
    best_.choices = std::move(choices);
    best_.is_feasible = found.is_feasible;
    best_.peak_usage = std::min<Wide>(found.peak, std::numeric_limits<int64_t>::max());
    best_.cost = found.cost;
  }

  void raise_bound(double bound) {
    best_.lower_bound = std::min(std::max(best_.lower_bound, std::ceil(bound)), best_.cost);
  }

  void report() const {
    if (options_.on_progress && !options_.on_progress(best_)) throw Stopped();
  }

  // Forbidden costs are paid only if no answer is found without them.
  void meet(std::optional<int64_t> limit, int64_t budget) {
    const Outcome strict = search(limit, Forbidden::kRuledOut, budget);
    if (best_.is_feasible && evaluation_.cost < kForbidden) return;
    const Outcome lax =
        search(limit, Forbidden::kPaidFor, std::max(budget - strict.work, budget / 4));
    if (best_.is_feasible && lax.is_proved) raise_bound(best_.cost);
  }

  void lower_the_peak(int64_t budget) {
    int64_t missed = *problem_.usage_limit;
    for (int turn = 0; turn < kBisections && best_.peak_usage - missed > 1; ++turn) {
      const int64_t limit = missed + (best_.peak_usage - missed) / 2;
      search(limit, Forbidden::kPaidFor, budget);
      if (best_.peak_usage > limit) missed = limit;
    }
  }

  Outcome search(std::optional<int64_t> limit, Forbidden forbidden, int64_t budget) {
    const std::optional<Reduction> reduction =
        reduce(problem_, limit, forbidden, [this] { report(); });
    // With forbidden costs paid for, the model's costs are on a scale of their own.
    const auto publish = [&](const Answer& answer, double bound) {
      if (answer.cost < kInfinity) offer(reduction->expansion.expand(answer.values));
      if (forbidden == Forbidden::kRuledOut) raise_bound(std::min<double>(bound, kForbidden));
    };
    Answer best;
    if (!reduction) {
      publish(best, kInfinity);
      return {.is_proved = true};
    }
    const Model& model = reduction->model;
    const Arcs arcs = arcs_of(model);
    if (solve_exactly(model, arcs, kExactWork, best)) {
      publish(best, best.cost);
      return {.is_proved = true};
    }

    std::vector<Values> starts;
    starts.reserve(options_.hints.size());
    for (const std::vector<int>& hint : options_.hints) {
      starts.push_back(reduction->expansion.project(hint, model.count()));
    }
    starts.push_back(reduction->expansion.project(leanest_choices(problem_), model.count()));
    const PackedModel packed(model);
    std::deque<Searcher> searchers;
    for (int seed = 0; seed < std::max(1, options_.threads); ++seed) {
      searchers.emplace_back(model, packed, arcs, seed, budget, starts);
    }

    Outcome outcome;
    double published = kInfinity, last_gain = kInfinity;
    int cycle_of_last_gain = 0;
    while (!outcome.is_proved) {
      const int64_t lap = searchers.size() > 1 ? kLapWorkOfThreads : kLapWork;
      outcome.work = std::min(outcome.work + lap, budget);
      run_lap(searchers, outcome.work, best, outcome.lower_bound);
      publish(best.cost < published ? best : Answer(), outcome.lower_bound);
      published = best.cost;
      report();

      const double share = 1 - options_.tolerance;
      if (best.cost < share * last_gain) {
        last_gain = best.cost;
        cycle_of_last_gain = searchers[0].cycles();
      }
      const int patience = best.cost < kForbidden ? options_.patience : kPatienceForFirstAnswer;
      outcome.is_proved = std::ceil(outcome.lower_bound) >= best.cost;
      if (outcome.work >= budget || outcome.lower_bound >= share * best.cost) break;
      if (searchers[0].cycles() - cycle_of_last_gain > patience) break;
    }
    return outcome;
  }

  static void run_lap(std::deque<Searcher>& searchers, int64_t work, Answer& best, double& bound) {
    for (Searcher& searcher : searchers) searcher.adopt(best);
    std::vector<std::future<void>> others;
    for (size_t index = 1; index < searchers.size(); ++index) {
      others.push_back(std::async(std::launch::async | std::launch::deferred, &Searcher::run_until,
                                  &searchers[index], work));
    }
    searchers[0].run_until(work);
    for (std::future<void>& other : others) other.get();
    for (const Searcher& searcher : searchers) {
      if (searcher.best().cost < best.cost) best = searcher.best();
      bound = std::max(bound, searcher.lower_bound());
    }
  }

  const Problem& problem_;
  const Options& options_;
  Solution best_;
  Evaluation evaluation_;
};

}  // namespace

Solution solve(const Problem& problem, const Options& options) {
  check_problem(problem);
  for (const std::vector<int>& hint : options.hints) check_choices(problem, hint);
  return Run(problem, options).solve();
}

}  // namespace shardwise::solver
