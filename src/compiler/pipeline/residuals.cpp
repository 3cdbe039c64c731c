#include "compiler/pipeline/residuals.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Prices are worked out again after one in so many of the residuals that are left has been taken.
constexpr size_t kRepricing = 16;

class LadderBuilder {
 public:
  LadderBuilder(const FlatGraph& flat, const std::vector<TaskOutline>& tasks,
                const std::vector<TaskGraph>& graphs, int forward, int64_t in_flight)
      : flat_(flat), in_flight_(static_cast<double>(in_flight)) {
    const TaskOutline& own = tasks[forward];
    own_.insert(own.nodes.begin(), own.nodes.end());
    for (size_t task = forward + 1; task < tasks.size(); ++task) {
      if (tasks[task].stage != own.stage || tasks[task].loop != own.loop) continue;
      for (const TaskGraph::Stored& stored : graphs[task].reads) {
        if (own_.contains(flat.graph.producer_id(stored.value))) keep(stored.value);
      }
    }
  }

  ResidualLadder run() {
    const double whole = estimate();
    ResidualLadder ladder{.bytes = static_cast<int64_t>(std::min(whole, 4e18))};
    size_t best = 0;
    double most_saved = 0;
    while (true) {
      std::vector<std::pair<double, ValueId>> prices;
      for (const ValueId value : kept_) {
        if (!can_recompute(value)) continue;
        double seconds = 0;
        for (const NodeId id : recipe_of(value)) seconds += flat_.nodes[id].seconds;
        prices.emplace_back(seconds / std::max(bytes_of(value), 1.0), value);
      }
      if (prices.empty()) break;
      std::ranges::sort(prices);
      prices.resize(prices.size() / kRepricing + 1);
      for (const auto& [price, value] : prices) {
        Values dropped = drop(value);
        const double saved = std::clamp(whole - estimate(), 0.0, 4e18);
        ladder.rungs.push_back({std::move(dropped), static_cast<int64_t>(saved)});
        if (saved <= most_saved) continue;
        most_saved = saved;
        best = ladder.rungs.size();
      }
    }
    ladder.rungs.resize(best);
    return ladder;
  }

 private:
  double bytes_of(ValueId value) const { return static_cast<double>(flat_.bytes_of(value)); }
  double estimate() const { return in_flight_ * kept_bytes_ + largest_group_; }

  void keep(ValueId value) {
    if (kept_.insert(value).second) kept_bytes_ += bytes_of(value);
  }

  bool can_recompute(ValueId value) const {
    const NodeId id = flat_.graph.producer_id(value);
    return own_.contains(id) && !flat_.graph.node(id).is(ops::repeat);
  }

  template <class Visit>
  void for_each_operand(NodeId id, const Visit& visit) const {
    for (const ValueId x : flat_.graph.node(id).operands) visit(base_of(flat_.graph, x));
  }

  // The nodes that would have to run again, and do not yet.
  std::set<NodeId> recipe_of(ValueId value) const {
    std::set<NodeId> recipe;
    for (std::vector<NodeId> work = {flat_.graph.producer_id(value)}; !work.empty();) {
      const NodeId id = work.back();
      work.pop_back();
      if (groups_.contains(id) || !recipe.insert(id).second) continue;
      for_each_operand(id, [&](ValueId x) {
        if (can_recompute(x) && !kept_.contains(x)) work.push_back(flat_.graph.producer_id(x));
      });
    }
    return recipe;
  }

  // Values that are computed from each other are a *group*, which is live all at once.
  NodeId group_of(NodeId id) {
    while (groups_.at(id) != id) id = groups_[id] = groups_.at(groups_[id]);
    return id;
  }

  Values drop(ValueId value) {
    const std::set<NodeId> recipe = recipe_of(value);
    kept_.erase(value);
    kept_bytes_ -= bytes_of(value);
    Values dropped = {value};
    std::vector<NodeId> neighbours = std::move(readers_[value]);
    for (const NodeId id : recipe) {
      groups_[id] = id;
      neighbours.push_back(id);
      for_each_operand(id, [&](ValueId x) {
        if (!own_.contains(flat_.graph.producer_id(x))) return;
        if (kept_.contains(x) || !can_recompute(x)) {
          keep(x);
          readers_[x].push_back(id);
        } else {
          dropped.push_back(x);
          neighbours.push_back(flat_.graph.producer_id(x));
        }
      });
    }
    const NodeId group = group_of(flat_.graph.producer_id(value));
    for (const NodeId id : neighbours) {
      const NodeId other = group_of(id);
      if (other == group) continue;
      groups_[other] = group;
      group_bytes_[group] += group_bytes_[other];
    }
    largest_group_ = std::max(largest_group_, group_bytes_[group] += bytes_of(value));
    return dropped;
  }

  const FlatGraph& flat_;
  const double in_flight_;
  std::set<NodeId> own_;
  std::set<ValueId> kept_;
  double kept_bytes_ = 0;
  std::map<NodeId, NodeId> groups_;  // of the nodes that run again
  std::map<NodeId, double> group_bytes_;
  std::map<ValueId, std::vector<NodeId>> readers_;  // of a kept value, among those nodes
  double largest_group_ = 0;
};

}  // namespace

ResidualLadder residual_ladder(const FlatGraph& flat, const std::vector<TaskOutline>& tasks,
                               const std::vector<TaskGraph>& graphs, int forward,
                               int64_t in_flight) {
  return LadderBuilder(flat, tasks, graphs, forward, in_flight).run();
}

}  // namespace shardwise::compiler
