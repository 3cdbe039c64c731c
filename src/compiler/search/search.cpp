#include "compiler/search/search.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <optional>

#include "compiler/search/space.h"
#include "compiler/search/ties.h"
#include "compiler/stages.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

// Each trial compiles the whole graph, so a large one gets fewer. This many nodes take about five
// seconds.
constexpr int64_t kNodeBudget = 150'000;
constexpr int64_t kFewestTrials = 5;
constexpr int64_t kDevicesThatDoubleATrial = 1024;

constexpr double kEffort = 0.15;  // of one solve
constexpr int kTrialsPerLimit = 4;

// Multiples of the least memory that the solver could be given.
constexpr double kLeanest = 1.02;
constexpr double kLeanLimits[] = {kLeanest, 1.1, 1.4};

struct Outcome {
  int64_t peak = 0;
  double seconds = 0;
};

int64_t to_bytes(double bytes) { return bytes < 9e18 ? static_cast<int64_t>(bytes) : INT64_MAX; }

bool has_annotations(const Request& request) {
  const auto is_marked = [](const Input& input) { return input.sharding.has_value(); };
  const auto marks = [](const ir::Node& node) { return node.is(ir::ops::constrain); };
  return std::any_of(request.inputs.begin(), request.inputs.end(), is_marked) ||
         std::any_of(request.graph.nodes().begin(), request.graph.nodes().end(), marks);
}

class Searcher {
 public:
  Searcher(const Request& request, const Target& target)
      : request_(request),
        target_(target),
        limit_(request.memory_limit.value_or(INT64_MAX)),
        space_(request, target),
        tied_(space_.network()),
        costs_(rates_for_search(target, request.mesh)) {
    const int64_t weight =
        (space_.node_count() + 1) * (1 + request.mesh.size() / kDevicesThatDoubleATrial);
    trials_left_ = std::max(kFewestTrials, kNodeBudget / weight);
  }

  Program run() {
    for (const Weights& weights : assumptions()) {
      if (trials_left_ > 0) explore(weights);
    }
    if (!fastest_) try_lean_layouts();
    // Propagation also decomposes composites, which the solver takes whole.
    if (!fastest_choices_.empty() && !request_.searches_inputs_only) {
      judge(propagated_from(fastest_choices_));
    }
    if (has_annotations(request_)) judge(propagated(request_.inputs), true);
    return std::move(fastest_ ? fastest_.value() : leanest_.value());
  }

 private:
  std::vector<Weights> assumptions() const {
    const bool overlaps = target_.rates.cores.count == 0;
    // Propagation seldom moves an activation, so neither should what it is to start from.
    if (request_.searches_inputs_only) {
      if (!overlaps) return {{1, 8}, {1, 1}};
      return {{0.3, 8}, {1, 8}, {0.05, 8}, {0.3, 1}, {1, 1}};
    }
    if (!overlaps) return {{1, 1}};
    return {{0.3, 1}, {1, 1}, {0.05, 1}};
  }

  // Feels for the usage limit under which the exact peak just meets the real one.
  void explore(const Weights& weights) {
    solver::Problem problem = tied_.problem(weights);
    const solver::Solution free = solve(problem, std::nullopt);
    const auto limit = static_cast<double>(limit_);
    const double floor = kLeanest * static_cast<double>(tied_.least_usage());
    auto too_much = static_cast<double>(free.peak_usage);
    if (too_much <= 1.1 * usage_per_byte_ * limit) {
      const Outcome outcome = attempt(free.choices);
      if (outcome.peak <= limit_) return;
      usage_per_byte_ = too_much / static_cast<double>(outcome.peak);
    }

    double enough = 0;
    double usage = std::min(usage_per_byte_ * limit, 0.99 * too_much);
    for (int trial = 0; trial < kTrialsPerLimit && trials_left_ > 0; ++trial) {
      usage = std::max(usage, floor);
      const solver::Solution found = solve(problem, to_bytes(usage));
      const Outcome outcome = attempt(found.choices);
      const double room = limit / static_cast<double>(outcome.peak);
      if (outcome.peak <= limit_) {
        enough = usage;
        usage_per_byte_ = usage / limit;
        usage = std::min(usage * std::max(room, 1.06), (usage + too_much) / 2);
      } else {
        if (usage <= floor) return;
        too_much = std::min(usage, static_cast<double>(found.peak_usage));
        usage = std::max(0.99 * room * too_much, enough > 0 ? (enough + too_much) / 2 : 0);
        if (enough == 0) usage_per_byte_ = usage / limit;
      }
      if (too_much < 1.02 * enough) return;
    }
  }

  void try_lean_layouts() {
    solver::Problem problem = tied_.problem(assumptions()[0]);
    hints_.clear();
    for (double slack : kLeanLimits) {
      const auto usage = to_bytes(slack * static_cast<double>(tied_.least_usage()));
      const std::vector<int> choices = solve(problem, usage).choices;
      judge(program_for(choices), true, choices);
    }
  }

  solver::Solution solve(solver::Problem& problem, std::optional<int64_t> usage_limit) {
    problem.usage_limit = usage_limit;
    solver::Solution solution = solver::solve(problem, {.effort = kEffort, .hints = hints_});
    if (!contains(hints_, solution.choices)) hints_.push_back(solution.choices);
    if (is_dumping()) {
      std::fprintf(stderr, "search: %zu nodes, limit %.4g: usage %.4g, cost %.5g, bound %.5g\n",
                   problem.nodes.size(), static_cast<double>(usage_limit.value_or(0)),
                   static_cast<double>(solution.peak_usage), solution.cost, solution.lower_bound);
    }
    return solution;
  }

  Outcome attempt(const std::vector<int>& choices) {
    const auto [entry, is_new] = outcomes_.try_emplace(choices);
    if (is_new) entry->second = judge(program_for(choices), false, choices);
    return entry->second;
  }

  Program program_for(const std::vector<int>& choices) {
    return request_.searches_inputs_only ? propagated_from(choices)
                                         : space_.program_for(tied_.untie(choices));
  }

  Program propagated_from(const std::vector<int>& choices) const {
    std::vector<Layout> layouts = space_.input_layouts(tied_.untie(choices));
    std::vector<Input> inputs = request_.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].packed) continue;
      // As the user spelled them, with any axes of size one.
      const std::optional<Sharding>& asked = inputs[i].sharding;
      for (size_t dim = 0; asked && dim < layouts[i].dims.size(); ++dim) {
        if (!asked->spec()[dim].any) layouts[i].dims[dim] = asked->layout().dims[dim];
      }
      inputs[i].sharding = Sharding(std::move(layouts[i]));
    }
    return propagated(std::move(inputs));
  }

  Program propagated(std::vector<Input> inputs) const {
    return compile({request_.graph, std::move(inputs), request_.mesh, request_.memory_limit},
                   target_);
  }

  // `is_fallback`: this Program would be tried under any other limit too.
  Outcome judge(Program program, bool is_fallback = false, std::vector<int> choices = {}) {
    --trials_left_;
    const Outcome outcome{peak_bytes(program), costs_.simulate(program).seconds};
    if (is_dumping()) {
      std::fprintf(stderr, "search: peak %.4g of %.4g, %.5g s\n", static_cast<double>(outcome.peak),
                   static_cast<double>(limit_), outcome.seconds);
    }
    if (outcome.peak > limit_) {
      if (is_fallback && (!leanest_ || outcome.peak < peak_bytes(*leanest_))) {
        leanest_ = std::move(program);
      }
    } else if (!fastest_ || outcome.seconds < least_seconds_) {
      fastest_ = std::move(program);
      fastest_choices_ = std::move(choices);
      least_seconds_ = outcome.seconds;
    }
    return outcome;
  }

  const Request& request_;
  const Target& target_;
  const int64_t limit_;
  Space space_;
  const TiedNetwork tied_;
  CostModel costs_;
  int64_t trials_left_ = 0;
  double usage_per_byte_ = 1;  // what the solver counts, for a byte of the exact peak
  std::vector<std::vector<int>> hints_;
  std::map<std::vector<int>, Outcome> outcomes_;

  std::optional<Program> fastest_;
  std::vector<int> fastest_choices_;
  double least_seconds_ = 0;
  std::optional<Program> leanest_;
};

}  // namespace

Program search(const Request& request, const Target& target) {
  return Searcher(request, target).run();
}

}  // namespace shardwise::compiler
