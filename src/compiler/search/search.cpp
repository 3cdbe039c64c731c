#include "compiler/search/search.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <map>
#include <optional>

#include "base/lists.h"
#include "compiler/debug.h"
#include "compiler/search/space.h"
#include "compiler/search/ties.h"
#include "compiler/sharding/lay_out.h"
#include "compiler/sharding/partition.h"
#include "ir/experts.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

// Each trial compiles the whole graph, so a large one gets fewer. This many nodes take a few
// seconds.
constexpr int64_t kNodeBudget = 100'000;
constexpr int64_t kFewestTrials = 6;
constexpr int64_t kDevicesThatDoubleATrial = 1024;

constexpr double kEffort = 0.15;  // of one solve
constexpr int kTrialsPerApproach = 4;

// These limits are multiples of the least memory that the solver could be given.
constexpr double kLeanest = 1.02;
constexpr double kLeanLimits[] = {kLeanest, 1.1, 1.4, HUGE_VAL};

constexpr double kShareOfLimit = 0.98;  // to aim for, leaving some for overlap
constexpr double kStride = 1.1;         // from a usage limit that was met to the next one
constexpr double kLeastGain = 0.01;

int64_t to_bytes(double bytes) { return bytes < 9e18 ? static_cast<int64_t>(bytes) : INT64_MAX; }

bool has_annotations(const Request& request) {
  const auto is_marked = [](const Input& input) { return input.sharding.has_value(); };
  const auto marks = [](const ir::Node& node) { return node.is(ir::ops::constrain); };
  return std::any_of(request.inputs.begin(), request.inputs.end(), is_marked) ||
         std::any_of(request.graph.nodes().begin(), request.graph.nodes().end(), marks);
}

// An answer that avoids what propagation would not do is used for the inputs' layouts alone. Such
// answers help a full search too, since propagation can decompose the composites that the solver
// takes whole.
bool is_for_propagation(const Approach& approach) {
  return approach.avoid != Approach::Avoid::None;
}

// The approaches that are likeliest to win come first. At least two differ in what they avoid.
std::vector<Approach> approaches_for(const Request& request, const Target& target) {
  using enum Approach::Avoid;
  const bool overlaps = !target.rates.shares_cores();
  // A mixture is written out once its layouts are known, which only propagation does.
  if (request.searches_inputs_only || ir::has_mixture(request.graph)) {
    if (!overlaps) return {{1, 1, All}, {1, 1, Early}};
    return {{0.4, 0.4, All}, {0.4, 0.4, Early}, {1, 0.3, All}, {0.1, 0.3, All}, {1, 1, Early}};
  }
  if (!overlaps) return {{1, 1, None}, {1, 1, Early}};
  return {{0.4, 0.4, None}, {1, 1, None},     {1, 0.3, All},
          {0.1, 0.3, All},  {0.1, 0.1, None}, {1, 1, Early}};
}

struct Outcome {
  int64_t peak = 0;
  double seconds = 0;
};

// Layouts that are tried under any limit that nothing else meets: an answer of the solver, or with
// no choices what the annotations give.
struct Fallback {
  Approach approach;
  std::optional<std::vector<int>> choices;
  Outcome outcome;
};

class LayoutSearch {
 public:
  LayoutSearch(const Request& request, const Target& target, Complete complete)
      : request_(request),
        may_recompute_(request.may_recompute),
        target_(target),
        complete_(complete),
        limit_(request.memory_limit.value_or(INT64_MAX)),
        approaches_(approaches_for(request, target)),
        space_(request, target),
        tied_(space_.cost_graph()) {
    request_.may_recompute = false;
    const int64_t weight =
        (space_.node_count() + 1) * (1 + request.mesh.size() / kDevicesThatDoubleATrial);
    trials_left_ = std::max(kFewestTrials, kNodeBudget / weight);
  }

  Program run() {
    for (size_t i = 0; i < approaches_.size(); ++i) {
      // Once something fits, each of the later approaches keeps a trial.
      trials_reserved_ = std::ssize(approaches_) - 1 - static_cast<int64_t>(i);
      if (trials_left_ > 0) explore(approaches_[i]);
    }
    if (!fastest_) try_lean_layouts();
    if (has_annotations(request_)) {
      fallbacks_.push_back({.outcome = judge(propagated(request_.inputs), true)});
    }
    if (!fastest_ && may_recompute_) recompute_in_finalists();
    return std::move(fastest_ ? fastest_.value() : leanest_.value());
  }

 private:
  bool may_try_again() const { return trials_left_ > (fastest_ ? trials_reserved_ : 0); }

  // Looks for the solver's usage limit under which the exact peak just meets the request's limit.
  void explore(const Approach& approach) {
    solver::Problem problem = tied_.problem(approach);
    const solver::Solution free = solve(problem, std::nullopt);
    const auto limit = static_cast<double>(limit_);
    const double floor = kLeanest * static_cast<double>(tied_.least_usage());
    double enough = 0;
    double too_much = HUGE_VAL;
    for (int trial = 0; trial < kTrialsPerApproach; ++trial) {
      double usage = std::max(kShareOfLimit * usage_per_byte_ * limit, floor);
      if (usage <= enough || usage >= too_much)
        usage = std::min((enough + too_much) / 2, enough > 0 ? kStride * enough : HUGE_VAL);
      usage = std::max(usage, floor);
      const bool is_free = usage >= static_cast<double>(free.peak_usage);
      const solver::Solution found = is_free ? free : solve(problem, to_bytes(usage));
      const Outcome outcome = attempt(approach, found.choices);
      if (!request_.memory_limit) return;

      const auto used = static_cast<double>(found.peak_usage);
      usage_per_byte_ = used / static_cast<double>(std::max<int64_t>(outcome.peak, 1));
      if (outcome.peak > limit_) {
        if (usage <= floor) return;
        too_much = std::min(usage, used);
      } else {
        // More memory is only worth asking for if it could lead to a better Program.
        const double gain = (found.cost - free.cost) / kCostPerSecond;
        if (outcome.seconds - gain > (1 - kLeastGain) * least_seconds_) return;
        enough = usage;
      }
      if (too_much < 1.03 * enough || !may_try_again()) return;
    }
  }

  // The solver's count of memory is rough, so its leanest answer need not have the lowest peak.
  // What is tried here does not depend on the limit, so the lowest peak that it finds is a limit
  // that can be met.
  void try_lean_layouts() {
    const Approach& first = approaches_.front();
    const Approach& other =
        *std::find_if(approaches_.begin(), approaches_.end(),
                      [&](const Approach& w) { return w.avoid != first.avoid; });
    for (const Approach& approach : {first, other}) {
      solver::Problem problem = tied_.problem(approach);
      hints_.clear();
      for (double slack : kLeanLimits) {
        const int64_t usage = to_bytes(slack * static_cast<double>(tied_.least_usage()));
        const std::vector<int> choices = solve(problem, usage).choices;
        fallbacks_.push_back({approach, choices, attempt(approach, choices, true)});
      }
      if (fastest_) return;
    }
  }

  // Recomputation takes longer than a trial, so only a few fallbacks get it: the leanest, the
  // fastest, the one with the least product of the two, and that of the annotations.
  void recompute_in_finalists() {
    std::vector<const Fallback*> finalists;
    const auto add_least = [&](const auto& measure) {
      add_once<const Fallback*>(
          finalists, &*std::ranges::min_element(fallbacks_, {}, [&](const Fallback& fallback) {
            return measure(static_cast<double>(fallback.outcome.peak), fallback.outcome.seconds);
          }));
    };
    add_least([](double peak, double /*seconds*/) { return peak; });
    add_least([](double /*peak*/, double seconds) { return seconds; });
    add_least(std::multiplies());
    if (!fallbacks_.back().choices) add_once<const Fallback*>(finalists, &fallbacks_.back());

    request_.may_recompute = true;
    for (const Fallback* finalist : finalists) {
      judge(finalist->choices ? program_for(finalist->approach, *finalist->choices)
                              : propagated(request_.inputs),
            true);
    }
  }

  solver::Solution solve(solver::Problem& problem, std::optional<int64_t> usage_limit) {
    problem.usage_limit = usage_limit;
    solver::Solution solution = solver::solve(problem, {.effort = kEffort, .hints = hints_});
    add_once(hints_, solution.choices);
    if (is_dumping()) {
      std::fprintf(stderr, "search: %zu nodes, limit %.4g: usage %.4g, cost %.5g, bound %.5g\n",
                   problem.nodes.size(), static_cast<double>(usage_limit.value_or(0)),
                   static_cast<double>(solution.peak_usage), solution.cost, solution.lower_bound);
    }
    return solution;
  }

  Outcome attempt(const Approach& approach, const std::vector<int>& choices,
                  bool is_fallback = false) {
    const auto [entry, is_new] = outcomes_.try_emplace({is_for_propagation(approach), choices});
    if (is_new || (is_fallback && is_leanest(entry->second.peak)))
      entry->second = judge(program_for(approach, choices), is_fallback);
    return entry->second;
  }

  Program program_for(const Approach& approach, const std::vector<int>& choices) {
    if (!is_for_propagation(approach)) {
      const ir::Graph partitioned = space_.partition_for(tied_.untie(choices));
      return complete_(request_, target_, space_.graph(), partitioned);
    }
    std::vector<Layout> layouts = space_.input_layouts(tied_.untie(choices));
    std::vector<Input> inputs = request_.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].packed) continue;
      inputs[i].sharding = Sharding(as_spelled(std::move(layouts[i]), inputs[i].sharding));
    }
    return propagated(std::move(inputs));
  }

  Program propagated(std::vector<Input> inputs) const {
    const Request request{.graph = request_.graph,
                          .inputs = std::move(inputs),
                          .mesh = request_.mesh,
                          .memory_limit = request_.memory_limit,
                          .may_recompute = request_.may_recompute};
    const ir::Graph graph = lay_out(request, target_);
    return complete_(request, target_, graph, partition(graph, target_.platform));
  }

  bool is_leanest(int64_t peak) const { return !leanest_ || peak < peak_bytes(*leanest_); }

  // Keeps the Program if it is the fastest that fits. One that does not fit may be kept as the
  // leanest only if it is a fallback, which would be tried under any other limit too.
  Outcome judge(Program program, bool is_fallback = false) {
    --trials_left_;
    const int64_t peak = peak_bytes(program);
    const double seconds = space_.costs().simulate(program).seconds;
    if (is_dumping()) {
      std::fprintf(stderr, "search: peak %.4g of %.4g, %.5g s\n", static_cast<double>(peak),
                   static_cast<double>(limit_), seconds);
    }
    if (peak > limit_) {
      if (is_fallback && is_leanest(peak)) leanest_ = std::move(program);
    } else if (!fastest_ || seconds < least_seconds_) {
      fastest_ = std::move(program);
      least_seconds_ = seconds;
    }
    return {peak, seconds};
  }

  Request request_;  // trials do not recompute
  const bool may_recompute_;
  const Target& target_;
  const Complete complete_;
  const int64_t limit_;
  const std::vector<Approach> approaches_;
  SearchSpace space_;
  const TiedGraph tied_;
  int64_t trials_left_ = 0;
  int64_t trials_reserved_ = 0;
  double usage_per_byte_ = 0.95;  // what the solver counted, for a byte of the last exact peak
  std::vector<std::vector<int>> hints_;
  std::map<std::pair<bool, std::vector<int>>, Outcome> outcomes_;
  std::vector<Fallback> fallbacks_;

  std::optional<Program> fastest_;
  double least_seconds_ = 0;
  std::optional<Program> leanest_;
};

}  // namespace

Program search(const Request& request, const Target& target, Complete complete) {
  return LayoutSearch(request, target, complete).run();
}

}  // namespace shardwise::compiler
