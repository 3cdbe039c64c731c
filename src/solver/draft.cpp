#include "solver/draft.h"

#include <algorithm>
#include <numeric>

namespace shardwise::solver {
namespace {

double finite(double cost) { return cost == kInfinity ? kForbidden : cost; }

}  // namespace

Draft::Draft(const Model& model, const Arcs& arcs, int64_t& work)
    : model_(model), arcs_(arcs), work_(work), prices_(model, work), versions_(model.count()) {}

void Draft::restart(const Values& values, const Prices& prices) {
  trial_ = values_ = values;
  prices_ = prices;
  version_of_steps_ = ++version_;
  excess_ = prices_.excess(values_);
  recount();
}

void Draft::recount() {
  cost_ = cost_scale_ = 0;
  const auto add = [&](double cost) {
    cost_ += finite(cost);
    if (cost < kForbidden) cost_scale_ += cost;
  };
  add(model_.constant);
  for (int v = 0; v < model_.count(); ++v) add(model_.variables[v].costs[values_[v]]);
  for (const Model::Link& link : model_.links) {
    add(model_.tables[link.table][values_[link.a] * model_.size(link.b) + values_[link.b]]);
  }
  work_ += 20 * (model_.count() + model_.links.size());
}

bool Draft::check() {
  recount();  // sums that held a forbidden cost have lost their small terms
  if (prices_.watch(values_)) return true;
  excess_ = prices_.excess(values_);
  version_of_steps_ = ++version_;
  return false;
}

std::vector<Move> Draft::moves_to(const Values& target, const std::vector<int>& variables) {
  for (const int v : variables) trial_[v] = target[v];
  std::vector<Move> moves;
  for (const int seed : variables) {
    if (trial_[seed] == values_[seed]) continue;
    std::vector<Move::Change>& changes = moves.emplace_back().changes;
    const auto take = [&](int v) {
      if (trial_[v] != values_[v]) changes.push_back({v, trial_[v]});
      trial_[v] = values_[v];
    };
    take(seed);
    for (size_t next = 0; next < changes.size(); ++next) {
      const int v = changes[next].variable;
      for (const Arc& arc : arcs_[v]) take(arc.other);
      work_ += 30 + 5 * arcs_[v].size();
    }
    work_ += 200;
  }
  return moves;
}

void Draft::assess(Move& move) {
  work_ += 10 + 2 * move.changes.size();
  const auto is_current = [&](const Move::Change& change) {
    return versions_[change.variable] <= move.version;
  };
  if (move.version >= version_of_steps_ &&
      std::all_of(move.changes.begin(), move.changes.end(), is_current)) {
    return;
  }
  std::erase_if(move.changes, [&](const Move::Change& change) {
    return values_[change.variable] == change.value;
  });
  move.version = version_;
  move.cost = 0;
  move.usage.assign(prices_.count() + 1, 0);
  for (const auto [v, value] : move.changes) trial_[v] = value;
  for (const auto [v, value] : move.changes) {
    const int old = values_[v];
    const std::vector<double>& costs = model_.variables[v].costs;
    move.cost += finite(costs[value]) - finite(costs[old]);
    for (const Arc& arc : arcs_[v]) {
      const int u = arc.other;
      if (u < v && trial_[u] != values_[u]) continue;
      move.cost += finite(arc.cost(value, trial_[u])) - finite(arc.cost(old, values_[u]));
    }
    prices_.add_change(v, old, value, move.usage.data());
    work_ += 40 + 20 * arcs_[v].size();
  }
  for (const auto [v, value] : move.changes) trial_[v] = values_[v];
  move.usage.pop_back();
  std::partial_sum(move.usage.begin(), move.usage.end(), move.usage.begin());
  work_ += 50 + 3 * prices_.count();
}

Move Draft::apply(const Move& move) {
  Move undo{move.changes};
  ++version_;
  for (Move::Change& change : undo.changes) {
    const int v = change.variable;
    std::swap(values_[v], change.value);
    trial_[v] = values_[v];
    versions_[v] = version_;
    for (const Arc& arc : arcs_[v]) versions_[arc.other] = version_;
    work_ += 20 + 3 * arcs_[v].size();
  }
  cost_ += move.cost;
  for (int k = 0; k < prices_.count(); ++k) excess_[k] += move.usage[k];
  return undo;
}

}  // namespace shardwise::solver
