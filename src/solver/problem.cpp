#include "solver/problem.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "shardwise/error.h"

namespace shardwise::solver {
namespace {

template <class... Arguments>
void require(bool holds, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  if (!holds) throw FormatError(fmt::format(format, std::forward<Arguments>(arguments)...));
}

bool has_negative(const std::vector<int64_t>& values) {
  return std::any_of(values.begin(), values.end(), [](int64_t value) { return value < 0; });
}

void check_node(const Problem::Node& node, size_t index) {
  require(!node.costs.empty(), "node {} has no strategy. Give it at least one cost.", index);
  require(!has_negative(node.costs), "node {} has a negative cost.", index);
  for (const Problem::Holding& holding : node.holdings) {
    require(holding.usages.size() == node.costs.size(),
            "node {} has {} costs but {} usages. Give one of each per strategy.", index,
            node.costs.size(), holding.usages.size());
    require(!has_negative(holding.usages), "node {} has a negative usage.", index);
  }
}

void check_edge(const Problem& problem, size_t index) {
  const Problem::Edge& edge = problem.edges[index];
  for (const int node : {edge.a, edge.b}) {
    require(node >= 0 && node < problem.nodes.size(),
            "edge {} names node {}, but there are {} nodes, numbered from 0.", index, node,
            problem.nodes.size());
  }
  require(edge.table >= 0 && edge.table < problem.tables.size(),
          "edge {} names table {}, but there are {} tables.", index, edge.table,
          problem.tables.size());
  const size_t rows = problem.nodes[edge.a].costs.size();
  const size_t columns = problem.nodes[edge.b].costs.size();
  require(problem.tables[edge.table].size() == rows * columns,
          "edge {} has {} costs, but nodes {} and {} have {} x {} strategies. Give one cost per "
          "pair.",
          index, problem.tables[edge.table].size(), edge.a, edge.b, rows, columns);
}

}  // namespace

bool Evaluation::is_better_than(const Evaluation& other) const {
  if (is_feasible != other.is_feasible) return is_feasible;
  if (is_feasible) return cost < other.cost;
  return std::tie(peak, cost) < std::tie(other.peak, other.cost);
}

void check_problem(const Problem& problem) {
  require(problem.usage_limit.value_or(0) >= 0, "the usage limit is negative.");
  for (size_t index = 0; index < problem.nodes.size(); ++index) {
    check_node(problem.nodes[index], index);
  }
  std::vector<bool> is_checked(problem.tables.size());
  for (size_t index = 0; index < problem.edges.size(); ++index) {
    check_edge(problem, index);
    const int table = problem.edges[index].table;
    if (is_checked[table]) continue;
    is_checked[table] = true;
    require(!has_negative(problem.tables[table]), "edge {} has a negative cost.", index);
  }
}

void check_choices(const Problem& problem, const std::vector<int>& choices) {
  require(choices.size() == problem.nodes.size(), "a hint has {} choices for {} nodes.",
          choices.size(), problem.nodes.size());
  for (size_t node = 0; node < choices.size(); ++node) {
    const size_t count = problem.nodes[node].costs.size();
    require(choices[node] >= 0 && choices[node] < count,
            "a hint picks strategy {} of node {}, which has {}.", choices[node], node, count);
  }
}

Evaluation evaluate(const Problem& problem, const std::vector<int>& choices) {
  Evaluation result;
  std::vector<std::pair<int64_t, int64_t>> changes;  // at one time, releases sort first
  for (size_t index = 0; index < choices.size(); ++index) {
    const Problem::Node& node = problem.nodes[index];
    result.cost += node.costs[choices[index]];
    for (const Problem::Holding& holding : node.holdings) {
      if (holding.begin >= holding.end) continue;
      changes.emplace_back(holding.begin, holding.usages[choices[index]]);
      changes.emplace_back(holding.end, -holding.usages[choices[index]]);
    }
  }
  for (const Problem::Edge& edge : problem.edges) {
    const size_t columns = problem.nodes[edge.b].costs.size();
    result.cost += problem.tables[edge.table][choices[edge.a] * columns + choices[edge.b]];
  }
  std::sort(changes.begin(), changes.end());
  Wide usage = 0;
  for (const auto& change : changes) {
    usage += change.second;
    result.peak = std::max(result.peak, usage);
  }
  result.is_feasible = !problem.usage_limit || result.peak <= *problem.usage_limit;
  return result;
}

std::vector<int> leanest_choices(const Problem& problem) {
  std::vector<int> choices;
  std::vector<std::pair<Wide, Cost>> keys;
  for (const Problem::Node& node : problem.nodes) {
    keys.clear();
    for (const Cost cost : node.costs) keys.emplace_back(0, cost);
    for (const Problem::Holding& holding : node.holdings) {
      if (holding.begin >= holding.end) continue;
      for (size_t i = 0; i < keys.size(); ++i) keys[i].first += holding.usages[i];
    }
    choices.push_back(std::min_element(keys.begin(), keys.end()) - keys.begin());
  }
  return choices;
}

bool are_leanest_everywhere(const Problem& problem) {
  const std::vector<int> choices = leanest_choices(problem);
  for (size_t index = 0; index < choices.size(); ++index) {
    for (const Problem::Holding& holding : problem.nodes[index].holdings) {
      const int64_t least = *std::min_element(holding.usages.begin(), holding.usages.end());
      if (holding.begin < holding.end && holding.usages[choices[index]] > least) return false;
    }
  }
  return true;
}

}  // namespace shardwise::solver
