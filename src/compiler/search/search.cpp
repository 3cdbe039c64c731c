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

// By how much the solver's usage may exceed the exact peak.
constexpr double kOverestimate = 1.1;

// A peak above this share of the limit may have left no memory to start exchanges early.
constexpr double kRoomToOverlap = 0.97;

int64_t to_bytes(double bytes) { return bytes < 9e18 ? static_cast<int64_t>(bytes) : INT64_MAX; }

bool has_annotations(const Request& request) {
  const auto is_marked = [](const Input& input) { return input.sharding.has_value(); };
  const auto marks = [](const ir::Node& node) { return node.is(ir::ops::constrain); };
  return std::any_of(request.inputs.begin(), request.inputs.end(), is_marked) ||
         std::any_of(request.graph.nodes().begin(), request.graph.nodes().end(), marks);
}

// One way to ask the solver, and to use its answer.
struct Approach {
  Weights weights;
  bool propagates = false;  // from the inputs' layouts, and drops the rest of the answer
};

// Propagation takes part even in a full search, since it can decompose the composites that the
// solver takes whole.
std::vector<Approach> approaches_for(const Request& request, const Target& target) {
  constexpr double kStrict = 30;
  constexpr double kLenient = 1;
  const bool overlaps = target.rates.cores.count == 0;
  if (request.searches_inputs_only) {
    if (!overlaps) return {{{1, kStrict}, true}, {{1, kLenient}, true}};
    return {{{0.4, kStrict}, true},
            {{0.1, kStrict}, true},
            {{1, kStrict}, true},
            {{0.4, kLenient}, true}};
  }
  if (!overlaps) return {{{1}}, {{1, kStrict}, true}};
  return {{{0.4}}, {{0.4, kStrict}, true}, {{1}}, {{0.1}}, {{0.1, kStrict}, true}};
}

class Searcher {
 public:
  Searcher(const Request& request, const Target& target)
      : request_(request),
        target_(target),
        limit_(request.memory_limit.value_or(INT64_MAX)),
        approaches_(approaches_for(request, target)),
        space_(request, target),
        tied_(space_.network()),
        costs_(rates_for_search(target, request.mesh)) {
    const int64_t weight =
        (space_.node_count() + 1) * (1 + request.mesh.size() / kDevicesThatDoubleATrial);
    trials_left_ = std::max(kFewestTrials, kNodeBudget / weight);
  }

  Program run() {
    for (const Approach& approach : approaches_) {
      if (trials_left_ > 0) explore(approach);
    }
    if (!fastest_) try_lean_layouts();
    if (has_annotations(request_)) judge(propagated(request_.inputs), true);
    return std::move(fastest_ ? fastest_.value() : leanest_.value());
  }

 private:
  // Feels for the usage limit under which the exact peak just meets the real one.
  void explore(const Approach& approach) {
    solver::Problem problem = tied_.problem(approach.weights);
    const solver::Solution free = solve(problem, std::nullopt);
    const auto limit = static_cast<double>(limit_);
    const double floor = kLeanest * static_cast<double>(tied_.least_usage());
    auto too_much = static_cast<double>(free.peak_usage);
    double usage = limit;
    if (too_much <= kOverestimate * limit) {
      const auto peak = static_cast<double>(attempt(approach, free.choices));
      if (peak <= kRoomToOverlap * limit || !request_.memory_limit) return;
      usage = std::min(limit / peak, kRoomToOverlap) * too_much;
    }

    double enough = 0;
    for (int trial = 0; trial < kTrialsPerLimit && trials_left_ > 0; ++trial) {
      usage = std::max(usage, floor);
      const solver::Solution found = solve(problem, to_bytes(usage));
      const double room = limit / static_cast<double>(attempt(approach, found.choices));
      if (room >= 1) {
        enough = usage;
        usage = std::min(usage * std::max(room, 1.06), (usage + too_much) / 2);
      } else {
        if (usage <= floor) return;
        too_much = std::min(usage, static_cast<double>(found.peak_usage));
        usage = std::max(0.99 * room * too_much, enough > 0 ? (enough + too_much) / 2 : 0);
      }
      if (too_much < 1.05 * enough) return;
    }
  }

  void try_lean_layouts() {
    const Approach& approach = approaches_.front();
    solver::Problem problem = tied_.problem(approach.weights);
    hints_.clear();
    for (double slack : kLeanLimits) {
      const auto usage = to_bytes(slack * static_cast<double>(tied_.least_usage()));
      judge(program_for(approach, solve(problem, usage).choices), true);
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

  // Returns the exact peak.
  int64_t attempt(const Approach& approach, const std::vector<int>& choices) {
    const auto [entry, is_new] = peaks_.try_emplace({approach.propagates, choices});
    if (is_new) entry->second = judge(program_for(approach, choices));
    return entry->second;
  }

  Program program_for(const Approach& approach, const std::vector<int>& choices) {
    if (!approach.propagates) return space_.program_for(tied_.untie(choices));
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

  // Returns the exact peak. A fallback would be tried under any other limit too.
  int64_t judge(Program program, bool is_fallback = false) {
    --trials_left_;
    const int64_t peak = peak_bytes(program);
    const double seconds = costs_.simulate(program).seconds;
    if (is_dumping()) {
      std::fprintf(stderr, "search: peak %.4g of %.4g, %.5g s\n", static_cast<double>(peak),
                   static_cast<double>(limit_), seconds);
    }
    if (peak > limit_) {
      if (is_fallback && (!leanest_ || peak < peak_bytes(*leanest_))) leanest_ = std::move(program);
    } else if (!fastest_ || seconds < least_seconds_) {
      fastest_ = std::move(program);
      least_seconds_ = seconds;
    }
    return peak;
  }

  const Request& request_;
  const Target& target_;
  const int64_t limit_;
  const std::vector<Approach> approaches_;
  Space space_;
  const TiedNetwork tied_;
  CostModel costs_;
  int64_t trials_left_ = 0;
  std::vector<std::vector<int>> hints_;
  std::map<std::pair<bool, std::vector<int>>, int64_t> peaks_;

  std::optional<Program> fastest_;
  double least_seconds_ = 0;
  std::optional<Program> leanest_;
};

}  // namespace

Program search(const Request& request, const Target& target) {
  return Searcher(request, target).run();
}

}  // namespace shardwise::compiler
