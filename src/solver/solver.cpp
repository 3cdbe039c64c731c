#include "solver/solver.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "solver/problem.h"

namespace shardwise::solver {
namespace {

constexpr double kWorkPerSecond = 5e8;
constexpr double kMostCombinations = 1e5;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Message passing under memory prices.
class Search {
 public:
  Search(const Problem& problem, const Options& options)
      : problem_(problem), options_(options), arcs_(problem.nodes.size()) {
    for (const Problem::Node& node : problem.nodes) {
      for (const Problem::Holding& holding : node.holdings) times_.push_back(holding.begin);
    }
    std::sort(times_.begin(), times_.end());
    times_.erase(std::unique(times_.begin(), times_.end()), times_.end());
    prices_.resize(times_.size());
    for (const Problem::Edge& edge : problem.edges) {
      if (edge.a == edge.b) continue;
      const Cost* costs = problem.tables[edge.table].data();
      const int index = messages_.size();
      arcs_[edge.a].push_back({edge.b, index, costs, size(edge.b), 1});
      arcs_[edge.b].push_back({edge.a, index + 1, costs, 1, size(edge.b)});
      messages_.emplace_back(size(edge.a));
      messages_.emplace_back(size(edge.b));
    }
  }

  Solution run() {
    offer(leanest_choices(problem_));
    for (const std::vector<int>& hint : options_.hints) offer(hint);
    double combinations = 1;
    for (int v = 0; v < arcs_.size(); ++v) combinations *= size(v);
    if (combinations <= kMostCombinations) {
      enumerate();
    } else {
      iterate();
    }
    return best_;
  }

 private:
  struct Arc {
    int other, incoming;
    const Cost* costs;
    int stride, other_stride;
    double cost(int i, int j) const {
      return std::min<double>(costs[i * stride + j * other_stride], kForbidden);
    }
  };

  int size(int v) const { return problem_.nodes[v].costs.size(); }
  int step(int64_t time) const {
    return std::lower_bound(times_.begin(), times_.end(), time) - times_.begin();
  }

  bool offer(const std::vector<int>& choices) {
    const Evaluation found = evaluate(problem_, choices);
    work_ += 100.0 * choices.size();
    if (!best_.choices.empty() && !found.is_better_than(evaluation_)) return false;
    evaluation_ = found;
    best_.choices = choices;
    best_.is_feasible = found.is_feasible;
    best_.peak_usage = std::min<Wide>(found.peak, std::numeric_limits<int64_t>::max());
    best_.cost = found.cost;
    return true;
  }

  void enumerate() {
    std::vector<int> choices(arcs_.size());
    for (int v = 0; v < choices.size();) {
      offer(choices);
      for (v = 0; v < choices.size() && ++choices[v] == size(v); ++v) choices[v] = 0;
    }
    best_.lower_bound = best_.cost;
  }

  void iterate() {
    std::vector<int> choices(arcs_.size());
    double rate = 0.5;
    for (int idle = 0; idle < 200 && work_ < options_.effort * kWorkPerSecond; ++idle) {
      sweep(-1, choices);
      const double bound = sweep(1, choices);
      if (bound > best_.lower_bound) best_.lower_bound = std::min(bound, best_.cost);
      reprice(choices, rate);
      rate = std::max(0.05, rate * 0.98);
      if (offer(choices)) idle = 0;
      if (options_.on_progress && !options_.on_progress(best_)) return;
      if (best_.is_feasible && best_.cost - best_.lower_bound < 1) return;
    }
  }

  // One pass of TRW-S, which also picks choices. Returns a lower bound.
  double sweep(int direction, std::vector<int>& choices) {
    std::vector<double> sums(prices_.size() + 1), belief, score;
    std::partial_sum(prices_.begin(), prices_.end(), sums.begin() + 1);
    double bound = -sums.back() * problem_.usage_limit.value_or(0);
    const int count = arcs_.size();
    for (int v = direction > 0 ? 0 : count - 1; v >= 0 && v < count; v += direction) {
      const Problem::Node& node = problem_.nodes[v];
      belief.assign(node.costs.begin(), node.costs.end());
      for (const Problem::Holding& holding : node.holdings) {
        const double price = std::max(0.0, sums[step(holding.end)] - sums[step(holding.begin)]);
        for (int i = 0; i < size(v); ++i) belief[i] += price * holding.usages[i];
      }
      score = belief;
      int ahead = 0;
      for (const Arc& arc : arcs_[v]) {
        const bool is_ahead = (arc.other - v) * direction > 0;
        ahead += is_ahead;
        for (int i = 0; i < size(v); ++i) {
          belief[i] += messages_[arc.incoming][i];
          score[i] += is_ahead ? messages_[arc.incoming][i] : arc.cost(i, choices[arc.other]);
        }
      }
      choices[v] = std::min_element(score.begin(), score.end()) - score.begin();
      const double share =
          1.0 / std::max<int>({1, ahead, static_cast<int>(arcs_[v].size()) - ahead});
      bound += (1 - share * ahead) * *std::min_element(belief.begin(), belief.end());
      for (const Arc& arc : arcs_[v]) {
        if ((arc.other - v) * direction > 0) bound += send(arc, belief, share);
      }
    }
    return bound;
  }

  double send(const Arc& arc, const std::vector<double>& belief, double share) {
    std::vector<double>& out = messages_[arc.incoming ^ 1];
    std::fill(out.begin(), out.end(), kInfinity);
    for (int i = 0; i < belief.size(); ++i) {
      const double base = share * belief[i] - messages_[arc.incoming][i];
      for (int j = 0; j < out.size(); ++j) out[j] = std::min(out[j], base + arc.cost(i, j));
    }
    work_ += belief.size() * out.size() + 20;
    const double least = *std::min_element(out.begin(), out.end());
    for (double& value : out) value = std::min(value - least, 1e15);
    return least;
  }

  void reprice(const std::vector<int>& choices, double rate) {
    if (!problem_.usage_limit || prices_.empty()) return;
    std::vector<double> usage(prices_.size() + 1);
    for (int v = 0; v < choices.size(); ++v) {
      for (const Problem::Holding& holding : problem_.nodes[v].holdings) {
        if (holding.begin >= holding.end) continue;
        usage[step(holding.begin)] += holding.usages[choices[v]];
        usage[step(holding.end)] -= holding.usages[choices[v]];
      }
    }
    std::partial_sum(usage.begin(), usage.end(), usage.begin());
    const double limit = *problem_.usage_limit;
    const double total = std::accumulate(prices_.begin(), prices_.end(), 0.0);
    for (int t = 0; t < prices_.size(); ++t) {
      if (usage[t] <= limit) prices_[t] *= 1 - rate / 2;
    }
    const int peak = std::max_element(usage.begin(), usage.end() - 1) - usage.begin();
    if (usage[peak] <= limit || total * limit > 1e17) return;
    prices_[peak] += rate * std::max(total, 0.01 * (1 + best_.lower_bound) / (1 + limit));
  }

  const Problem& problem_;
  const Options& options_;
  std::vector<std::vector<Arc>> arcs_;
  std::vector<std::vector<double>> messages_;
  std::vector<int64_t> times_;
  std::vector<double> prices_;
  Solution best_;
  Evaluation evaluation_;
  double work_ = 0;
};

}  // namespace

Solution solve(const Problem& problem, const Options& options) {
  check_problem(problem);
  for (const std::vector<int>& hint : options.hints) check_choices(problem, hint);
  return Search(problem, options).run();
}

}  // namespace shardwise::solver
