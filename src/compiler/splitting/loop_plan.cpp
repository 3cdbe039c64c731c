#include "compiler/splitting/loop_plan.h"

#include <algorithm>
#include <utility>

#include "compiler/rewrite.h"
#include "compiler/value_kinds.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr int kMostRunsOfANode = 2;

// A value of an earlier loop is stored for a later one if the largest is this many times larger.
constexpr int64_t kSmallBy = 16;

bool only_rearranges(const Op& op) {
  return (op.traits & (kElementwise | kView | kMarker | kLooksUp | kInPlace)) != 0 ||
         &op == &ops::sort || &op == &ops::cumulative;
}

// Loops are numbered in the order in which they run. The *level* of a value is the number of loops
// that must have run before it is whole.
class Planner {
 public:
  // Until the rows meet heavy work, whatever is wanted whole is computed so, before any loop.
  // Unless `waits_for_heavy_work`, it is computed in a loop.
  Planner(const Graph& graph, const LoopRequest& request, bool waits_for_heavy_work)
      : graph_(graph),
        request_(request),
        waits_for_heavy_work_(waits_for_heavy_work),
        follower_(graph, request.rows),
        uses_(use_counts(graph)),
        kinds_(value_kinds(graph)),
        states_(graph.value_count()),
        plan_{.loop_of = std::vector<int>(graph.value_count(), kOutside),
              .is_wanted = std::vector<bool>(graph.value_count()),
              .shares = Shares(graph.value_count())} {}

  LoopPlan run() {
    for (NodeId id = 0; id < graph_.node_count() && !plan_.obstacle; ++id) place(id);
    if (!plan_.obstacle && !has_heavy_rows_) plan_.obstacle = hider_of_heavy_work_;
    if (!plan_.obstacle) fill_loops();
    return std::move(plan_);
  }

  bool has_heavy_rows() const { return has_heavy_rows_; }

  // Results of heavy work or of loops that do not follow from the starts, but whose rows are read.
  const std::map<ValueId, Share>& further_starts() const { return further_starts_; }

 private:
  struct State {
    int first_loop = 0;  // that can compute its share
    int level = 0;
    bool is_late = false;         // it is whole only once a loop has run for it
    bool is_read_whole = false;   // by a node, or as an output
    std::optional<NodeId> hider;  // a node that has mixed up the rows from which it is made
  };

  // ---- Forwards: the split and the loop of each node

  Shares finished(const Values& values) const {
    Shares shares = shares_of(values, plan_.shares);
    std::ranges::replace_if(shares, &Share::is_term, Share{});
    return shares;
  }

  int first_loop_for(const Node& node, const NodeSplit& split) const {
    int loop = 0;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId x = node.operands[i];
      loop = std::max(
          loop, is_read_in_parts(x, split.operands[i]) ? states_[x].first_loop : states_[x].level);
    }
    return loop;
  }

  bool is_read_in_parts(ValueId value, const Share& share) const {
    return !share.is_whole() && share == plan_.shares[value];
  }

  // Terms that nothing else reads go on as terms, so that a sum of many has one accumulator.
  std::optional<NodeSplit> split_of_terms(const Node& node) const {
    Shares operands = shares_of(node.operands, plan_.shares);
    std::optional<int> loop;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].is_term()) continue;
      const int own = states_[node.operands[i]].first_loop;
      if (uses_[node.operands[i]] > 1 || loop.value_or(own) != own) return std::nullopt;
      loop = own;
    }
    // Scaling comes after the loop, since terms times infinity would not add up to infinity.
    const bool scales = node.is(ops::multiply) || node.is(ops::divide);
    if (!loop || scales || node.op->has(kHeavy) || node.op->has(kFree)) return std::nullopt;
    if (node.is(ops::repeat)) operands = with_starts(node, operands);
    std::optional<NodeSplit> split = follower_.forwards(node, operands);
    if (!split || first_loop_for(node, *split) != loop) return std::nullopt;
    // So does adding a whole value.
    const auto terms = [](const Shares& shares) {
      return std::ranges::count_if(shares, &Share::is_term);
    };
    return node.is(ops::repeat) || terms(split->operands) == terms(operands) ? split : std::nullopt;
  }

  // Rows that have been mixed up are still rows, and any way to part them gives the right answer.
  std::optional<NodeSplit> split_anew(const Node& node) const {
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Shape& shape = graph_.shape(node.operands[i]);
      if (!states_[node.operands[i]].hider || !has_sets_of_rows(shape)) continue;
      Shares operands = finished(node.operands);
      operands[i] = Share::rows(0, shape[0] / request_.rows);
      return follower_.forwards(node, operands);
    }
    return std::nullopt;
  }

  bool has_sets_of_rows(const Shape& shape) const {
    return !shape.empty() && shape[0] > 0 && shape[0] % request_.rows == 0;
  }

  // The shares of a loop's operands, with rows for each carry whose result is a start.
  Shares with_starts(const Node& loop, Shares operands) const {
    for (size_t i = 0; i < loop.results.size(); ++i) {
      const auto start = request_.starts.find(loop.results[i]);
      if (start != request_.starts.end() && operands[i].is_whole()) operands[i] = start->second;
    }
    return operands;
  }

  // A finished sum that starts one of the loop's own sums is whole, and is not given as its terms.
  std::optional<NodeSplit> loop_split(const Node& loop, const Shares& operands) const {
    std::optional<NodeSplit> split = follower_.forwards(loop, operands);
    for (size_t i = 0; split && i < operands.size(); ++i) {
      if (split->operands[i].is_term() && plan_.shares[loop.operands[i]].is_term())
        return std::nullopt;
    }
    return split;
  }

  std::optional<NodeSplit> split_of(NodeId id) const {
    const Node& node = graph_.node(id);
    if (request_.roles[id] == Role::Outside) return std::nullopt;
    if (auto split = split_of_terms(node)) return split;
    const Shares operands = finished(node.operands);
    if (node.is(ops::repeat)) {
      if (auto split = loop_split(node, with_starts(node, operands))) return split;
      if (auto split = loop_split(node, operands)) return split;
    } else if (auto split = follower_.forwards(node, operands)) {
      return split;
    }
    if (const auto start = request_.starts.find(node.results[0]); start != request_.starts.end()) {
      return follower_.backwards({start->first, start->second});
    }
    const bool has_rows = std::ranges::any_of(operands, &Share::is_rows);
    return !has_rows && has_heavy_work(node) ? split_anew(node) : std::nullopt;
  }

  // A broadcast is made again wherever it is read. What merely follows a term is done once, to the
  // sum, unless it saves an accumulator or a rounding.
  bool is_given_by_its_loop(const Node& node, const NodeSplit& split) const {
    if (node.op->has(kFree)) return false;
    const auto terms = std::ranges::count_if(split.operands, &Share::is_term);
    const bool widens = node.is(ops::convert) && size_of(graph_.dtype(node.results[0])) >
                                                     size_of(graph_.dtype(node.operands[0]));
    return terms != 1 || widens || node.is(ops::repeat);
  }

  void place(NodeId id) {
    const Node& node = graph_.node(id);
    const std::optional<NodeSplit> split = split_of(id);
    State state;
    bool has_rows = false;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      State& operand = states_[node.operands[i]];
      const bool is_in_parts = split && is_read_in_parts(node.operands[i], split->operands[i]);
      operand.is_read_whole |= !is_in_parts;
      state.level = std::max(state.level, operand.level);
      state.is_late |= is_in_parts && operand.is_late;
      if (!state.hider) state.hider = operand.hider;
      has_rows |= plan_.shares[node.operands[i]].is_rows();
    }
    if (split) {
      place_split(id, *split, state);
    } else {
      if (has_rows && request_.roles[id] != Role::Outside) state.hider = id;
      note_unsplit(id, has_rows, state);
    }
    for (ValueId result : node.results) states_[result] = state;
    if (split && split->body && state.is_late) place_whole_results(id, *split);
  }

  void place_whole_results(NodeId id, const NodeSplit& split) {
    const Node& node = graph_.node(id);
    Values& operands = plan_.whole_operands[id] = node.operands;
    int level = 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!split.operands[i].is_whole()) operands[i] = kNoValue;
      if (operands[i] != kNoValue) level = std::max(level, states_[operands[i]].level);
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      if (!split.results[i].is_whole()) continue;
      states_[node.results[i]] = {level, level};
      plan_.loop_of[node.results[i]] = kOutside;
    }
  }

  void place_split(NodeId id, const NodeSplit& split, State& state) {
    const Node& node = graph_.node(id);
    const bool is_heavy = has_heavy_work(node);
    has_heavy_rows_ |= is_heavy;
    state.hider.reset();
    state.is_late |= is_heavy || !waits_for_heavy_work_;
    state.first_loop = first_loop_for(node, split);
    if (state.is_late && is_given_by_its_loop(node, split)) {
      for (ValueId result : node.results) plan_.loop_of[result] = state.first_loop;
      state.level = state.first_loop + 1;
      if (std::cmp_less(plan_.loops.size(), state.level)) plan_.loops.resize(state.level);
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      const Share& share = split.results[i];
      plan_.shares[node.results[i]] = share.is_term() && !state.is_late ? Share{} : share;
      if (share.is_rows())
        largest_ = std::max(largest_, element_count(graph_.shape(node.results[i])));
    }
    splits_[id] = split;
    if (state.first_loop > 0 && !first_barrier_) first_barrier_ = barrier_before(node);
  }

  void note_unsplit(NodeId id, bool has_rows, State& state) {
    const Node& node = graph_.node(id);
    const bool is_heavy = has_heavy_work(node);
    if (request_.roles[id] == Role::Required ||
        (is_heavy && has_rows && node.is(ops::repeat) && request_.roles[id] != Role::Outside)) {
      plan_.obstacle = id;
    }
    if (is_heavy && !hider_of_heavy_work_) hider_of_heavy_work_ = state.hider;
    if (!only_rearranges(*node.op)) state.hider.reset();
    state.first_loop = state.level;
    const Share share = follower_.unsplit(node, shares_of(node.operands, plan_.shares));
    for (ValueId result : node.results) {
      const auto start = request_.starts.find(result);
      plan_.shares[result] = start != request_.starts.end() ? start->second : share;
    }
  }

  // The node that needed all rows of an earlier loop, on the way to this node.
  NodeId barrier_before(const Node& node) const {
    const auto latest = [&](const Node& user) {
      return std::ranges::max(user.operands, {}, [&](ValueId x) {
        return std::pair(states_[x].level, !plan_.shares[x].is_rows());
      });
    };
    for (ValueId value = latest(node);;) {
      const NodeId id = graph_.producer_id(value);
      if (plan_.loop_of[value] != kOutside || graph_.node(id).operands.empty()) return id;
      value = latest(graph_.node(id));
      if (plan_.shares[value].is_rows() && !splits_.contains(id)) return id;
    }
  }

  // ---- Backwards: what is wanted whole, and the work of each loop

  void want(ValueId value) {
    if (plan_.is_wanted[value]) return;
    plan_.is_wanted[value] = true;
    const int loop = plan_.loop_of[value];
    if (loop != kOutside) plan_.loops[loop].results.push_back({value, plan_.shares[value]});
  }

  void fill_loops() {
    for (ValueId output : graph_.outputs()) {
      states_[output].is_read_whole = true;
      want(output);
    }
    std::vector<Values> outside(plan_.loops.size() + 1);  // by level
    for (ValueId value = graph_.value_count(); value-- > 0;) {
      if (plan_.loop_of[value] == kOutside) outside[states_[value].level].push_back(value);
    }
    std::vector<int> runs(graph_.node_count());
    for (int level = static_cast<int>(plan_.loops.size()); level >= 0; --level) {
      for (const ValueId value : outside[level]) {
        if (!plan_.is_wanted[value]) continue;
        for (ValueId operand : operands_outside(graph_, plan_, graph_.producer_id(value))) {
          if (operand != kNoValue) want(operand);
        }
      }
      if (level == 0) return;
      PartLoop& loop = plan_.loops[level - 1];
      loop.work = work_for(graph_, loop.results,
                           [&](const Need& need) { return split_for(need, level - 1); });
      for (const Need& input : loop.work.inputs) {
        want(input.value);
        if (splits_.contains(graph_.producer_id(input.value))) note_further_start(input);
      }
      for (const auto& [id, split] : loop.work.nodes) {
        const Node& node = graph_.node(id);
        if (!has_heavy_work(node)) continue;
        for (size_t i = 0; i < node.results.size(); ++i)
          note_further_start({node.results[i], split.results[i]});
        if (++runs[id] <= kMostRunsOfANode) continue;
        plan_.obstacle = first_barrier_.value_or(id);
        return;
      }
    }
  }

  void note_further_start(const Need& need) {
    if (need.share.is_rows() && plan_.shares[need.value].is_whole())
      further_starts_.emplace(need.value, need.share);
  }

  // How a loop computes a share, unless it should read it from outside.
  std::optional<NodeSplit> split_for(const Need& need, int loop) const {
    const NodeId id = graph_.producer_id(need.value);
    const Node& node = graph_.node(id);
    const State& state = states_[need.value];
    if (plan_.loop_of[need.value] == loop && need.share == plan_.shares[need.value])
      return splits_.at(id);
    if (need.share.is_whole())
      return is_repeated(need.value) ? std::optional(NodeSplit::whole(node)) : std::nullopt;

    const bool is_small = element_count(graph_.shape(need.value)) <= largest_ / kSmallBy;
    const bool is_own = splits_.contains(id) && need.share == plan_.shares[need.value];
    if (is_own && state.level > loop) return splits_.at(id);
    if (!node.op->has(kFree)) {
      if (state.is_late && (state.is_read_whole || is_small)) return std::nullopt;
      if (request_.roles[id] == Role::Outside && (is_small || has_heavy_work(node)))
        return std::nullopt;
    }
    if (is_own) return splits_.at(id);
    return state.is_late || splits_.contains(id) ? std::nullopt : follower_.backwards(need);
  }

  // Whether each part makes the whole value for itself. Outside, the copies of all weights would
  // take memory at once.
  bool is_repeated(ValueId value) const {
    const Node& node = graph_.producer(value);
    if (node.op->has(kFree)) return true;
    if (node.is(ops::parameter) || splits_.contains(graph_.producer_id(value))) return false;
    if (node.op->has(kView) || node.is(ops::barrier)) return true;
    if (!request_.reads_stored_weights) return false;
    if (node.is(ops::convert)) return true;
    return states_[value].level == 0 && kinds_[value] != ValueKind::Activation;
  }

  const Graph& graph_;
  const LoopRequest& request_;
  const bool waits_for_heavy_work_;
  const Follower follower_;
  const std::vector<int> uses_;
  const std::vector<ValueKind> kinds_;
  std::vector<State> states_;  // by value
  std::map<NodeId, NodeSplit> splits_;
  LoopPlan plan_;
  int64_t largest_ = 0;  // the most elements of any value with rows
  bool has_heavy_rows_ = false;
  std::optional<NodeId> hider_of_heavy_work_;
  std::optional<NodeId> first_barrier_;
  std::map<ValueId, Share> further_starts_;
};

}  // namespace

const Values& operands_outside(const Graph& graph, const LoopPlan& plan, NodeId id) {
  const auto own = plan.whole_operands.find(id);
  return own != plan.whole_operands.end() ? own->second : graph.node(id).operands;
}

LoopPlan plan_loops(const Graph& graph, LoopRequest request) {
  Planner planner(graph, request, true);
  LoopPlan plan = planner.run();
  if (plan.obstacle) return plan;
  if (!planner.has_heavy_rows()) return Planner(graph, request, false).run();
  if (planner.further_starts().empty()) return plan;
  // The gradient of a mean starts from a constant, and dropout's masks from a seed. They meet the
  // rows only later.
  request.starts.insert(planner.further_starts().begin(), planner.further_starts().end());
  LoopPlan further = Planner(graph, request, true).run();
  return std::move(further.obstacle ? plan : further);
}

}  // namespace shardwise::compiler
