#pragma once

#include <random>
#include <vector>

#include "solver/problem.h"

namespace shardwise::solver {

struct Recipe {
  int nodes = 7;
  int strategies = 4;  // at most
  int edges = 10;
  int holdings = 1;
  int forbidden_percent = 0;
  int spare = 4;  // the limit, less the peak of the leanest choices
};

// Sparse and dense, loose and infeasible, with and without forbidden costs.
inline Recipe varied_recipe(unsigned seed) {
  const int n = seed;
  return {.edges = 3 + n % 11,
          .holdings = 1 + n % 2,
          .forbidden_percent = 20 * (n % 3),
          .spare = 2 * (n % 7) - 3};
}

inline Problem random_problem(unsigned seed, const Recipe& recipe) {
  std::mt19937 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const auto costs = [&](size_t count, int forbidden_percent) {
    std::vector<Cost> values(count);
    for (Cost& value : values) value = below(100) < forbidden_percent ? kForbidden : below(100);
    return values;
  };
  Problem problem;
  problem.nodes.resize(recipe.nodes);
  for (Problem::Node& node : problem.nodes) {
    node.costs = costs(1 + below(recipe.strategies), recipe.forbidden_percent / 4);
    node.holdings.resize(recipe.holdings);
    for (Problem::Holding& holding : node.holdings) {
      holding.begin = below(recipe.nodes);
      holding.end = holding.begin + below(recipe.nodes);
      for (size_t i = 0; i < node.costs.size(); ++i) holding.usages.push_back(1 + below(9));
    }
  }
  for (int table = 0; table < recipe.edges; ++table) {
    const int a = below(recipe.nodes);
    const int b = below(recipe.nodes);
    problem.edges.push_back({a, b, table});
    problem.tables.push_back(costs(problem.nodes[a].costs.size() * problem.nodes[b].costs.size(),
                                   recipe.forbidden_percent));
  }
  const Wide peak = evaluate(problem, leanest_choices(problem)).peak;
  problem.usage_limit = std::max<Wide>(0, peak + recipe.spare);
  return problem;
}

inline Evaluation brute_force(const Problem& problem) {
  std::vector<int> choices(problem.nodes.size());
  Evaluation best = evaluate(problem, choices);
  while (true) {
    size_t node = 0;
    while (node < choices.size() && ++choices[node] == problem.nodes[node].costs.size()) {
      choices[node++] = 0;
    }
    if (node == choices.size()) return best;
    const Evaluation found = evaluate(problem, choices);
    if (found.is_better_than(best)) best = found;
  }
}

}  // namespace shardwise::solver
