#include "compiler/splitting/time_split.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "ir/attention.h"
#include "ir/factors.h"
#include "ir/ops.h"
#include "ir/while_loop.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Kind = Share::Kind;

// The same elements under another shape, if one dimension has all the rows.
std::optional<Share> reshaped(const Share& share, const Shape& from, const Shape& to,
                              int64_t rows) {
  if (element_count(from) == 0) return std::nullopt;
  const int64_t row_stride = share.inner * dense_strides(from)[share.dim];
  const Ints strides = dense_strides(to);
  for (int64_t dim = 0; dim < std::ssize(to); ++dim) {
    if (row_stride % strides[dim] == 0 && (strides[dim] * to[dim]) % (row_stride * rows) == 0) {
      return Share::rows(dim, row_stride / strides[dim]);
    }
  }
  return std::nullopt;
}

// The causal rule and dropout go by global indices, and only the batch's can be given.
bool goes_by_indices(const Graph& graph, const Node& node, const FactorRule& rule, int factor) {
  if (!node.is(ops::attention) && !node.is(ops::attention_grad)) return false;
  return factor != rule.operands[0][0].factor &&
         (node.attrs.flag("causal") || AttentionOperands(graph, node).key);
}

std::optional<NodeSplit> along_factor(const Graph& graph, const Node& node, const FactorRule& rule,
                                      int factor, int64_t inner) {
  if (factor == kWhole || goes_by_indices(graph, node, rule, factor)) return std::nullopt;
  const Factor& along = rule.factors[factor];
  // The factor of a dimension that is looked up goes by global indices too.
  bool is_possible = along.kind == Factor::Kind::Free && along.reducer != Reducer::Merge;
  const auto shares_of = [&](const Values& values, const std::vector<TensorRule>& rules,
                             const Share& otherwise) {
    Shares shares(values.size(), otherwise);
    for (size_t i = 0; i < values.size(); ++i) {
      for (int64_t dim = 0; dim < std::ssize(rules[i]); ++dim) {
        if (rules[i][dim].factor != factor) continue;
        is_possible = is_possible && !shares[i].is_rows() && rules[i][dim].window == Window{} &&
                      graph.shape(values[i])[dim] == along.size;
        shares[i] = Share::rows(dim, inner);
      }
    }
    return shares;
  };
  NodeSplit split{shares_of(node.operands, rule.operands, {}),
                  shares_of(node.results, rule.results, Share::term(along.reducer))};
  return is_possible ? std::optional(split) : std::nullopt;
}

// Whether the node, given the terms of some operands, gives the terms of its result.
bool is_linear(const Graph& graph, const Node& node, const Shares& operands) {
  const auto is_sum = [&](size_t i) { return operands[i] == Share::term(); };
  const auto are_sums = [&](size_t begin, size_t end) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool is_inside = i >= begin && i < end;
      if (is_inside ? !is_sum(i) && operands[i].kind != Kind::Zeros : !operands[i].is_whole()) {
        return false;
      }
    }
    return true;
  };
  const auto has_floats = [&] {
    return is_float(graph.dtype(node.operands[0])) && is_float(graph.dtype(node.results[0]));
  };
  if (node.is(ops::shard_like)) return is_sum(0) && !operands[1].is_rows();
  if (node.op->has(kView) || node.op->has(kMarker) || node.is(ops::negate) ||
      node.is(ops::gather) || node.is(ops::scatter_sum)) {
    return are_sums(0, 1);
  }
  if (node.is(ops::convert) || node.is(ops::divide)) return has_floats() && are_sums(0, 1);
  if (node.is(ops::reduce)) {
    return node.attrs.get<Reducer>("reducer") == Reducer::Sum && are_sums(0, 1);
  }
  if (node.is(ops::multiply) || node.is(ops::dot)) return are_sums(0, 1) || are_sums(1, 2);
  if (node.is(ops::select)) return are_sums(1, 3);
  if (node.is(ops::scatter)) return node.attrs.text("combiner") == "set" && are_sums(0, 2);
  return (node.is(ops::add) || node.is(ops::subtract) || node.is(ops::update_slice)) &&
         are_sums(0, operands.size());
}

Share needed_as(const Share& share) { return share.is_whole() ? Share{} : share; }

// The shares of a body's values, given those of its inputs.
struct BodyShares {
  BodyShares(const Graph& body, const Follower& follower, const Shares& inputs)
      : values(body.value_count()) {
    for (NodeId id = 0; id < body.node_count(); ++id) {
      const Node& node = body.node(id);
      if (node.is(ops::parameter)) {
        values[node.results[0]] = inputs[node.attrs.integer("index")];
        continue;
      }
      const Shares operands = shares_of(node.operands, values);
      const std::optional<NodeSplit> split = follower.forwards(node, operands);
      for (size_t i = 0; i < operands.size(); ++i) {
        is_possible &= operands[i].is_whole() || (split && split->operands[i] == operands[i]);
      }
      for (size_t i = 0; i < node.results.size(); ++i) {
        values[node.results[i]] = split ? split->results[i] : follower.unsplit(node, operands);
      }
      if (split) splits[id] = *split;
    }
  }

  Shares values;
  std::map<NodeId, NodeSplit> splits;
  bool is_possible = true;
};

// Gives some carries the shares that the body hands on to them, and says whether there were any.
// Rows come first: a value that seems whole may yet prove to be a term, once they have spread.
bool widen_carries(Shares& inputs, const Shares& initial, const Shares& next) {
  for (const Kind kind : {Kind::Rows, Kind::Term, Kind::Whole}) {
    bool has_changed = false;
    for (size_t i = 0; i < next.size(); ++i) {
      const bool is_open = kind == Kind::Rows   ? initial[i].is_whole() && !inputs[i].is_rows()
                           : kind == Kind::Term ? inputs[i].is_whole()
                                                : inputs[i].kind == Kind::Zeros;
      if (!is_open || next[i].kind != kind) continue;
      inputs[i] = next[i];
      has_changed = true;
    }
    for (size_t i = 0; has_changed && kind == Kind::Rows && i < next.size(); ++i) {
      if (!inputs[i].is_rows()) inputs[i] = initial[i];
    }
    if (has_changed) return true;
  }
  return false;
}

bool can_hand_on(const Share& next, const Share& carry) {
  if (carry.is_term()) return carry == Share::term() && (next == carry || next.kind == Kind::Zeros);
  return next == carry || next.is_whole();
}

}  // namespace

NodeSplit NodeSplit::whole(const Node& node) {
  return {Shares(node.operands.size()), Shares(node.results.size())};
}

PartWork work_for(const Graph& graph, const std::vector<Need>& wanted,
                  const std::function<std::optional<NodeSplit>(const Need&)>& split_for) {
  PartWork work;
  std::set<Need> made;
  std::set<Need> missing;
  for (std::vector<Need> open = wanted; !open.empty();) {
    const Need need = open.back();
    open.pop_back();
    if (made.contains(need) || missing.contains(need)) continue;
    const std::optional<NodeSplit> split = split_for(need);
    if (!split) {
      missing.insert(need);
      continue;
    }
    const Node& node = graph.producer(need.value);
    work.nodes.emplace(graph.producer_id(need.value), *split);
    for (size_t i = 0; i < node.results.size(); ++i)
      made.insert({node.results[i], split->results[i]});
    for (size_t i = 0; i < node.operands.size(); ++i)
      open.push_back({node.operands[i], split->operands[i]});
  }
  for (const Need& need : missing) {
    if (!made.contains(need)) work.inputs.push_back(need);
  }
  return work;
}

std::optional<NodeSplit> Follower::forwards(const Node& node, const Shares& operands) const {
  if (std::ranges::all_of(operands, &Share::is_whole)) return std::nullopt;
  if (node.is(ops::repeat)) return through_loop(node, operands);
  if (std::ranges::any_of(operands, &Share::is_term)) {
    const auto can_be_added = [](const Share& x) { return x.is_whole() || x == Share::term(); };
    if (!is_linear(graph_, node, operands)) {
      const bool adds = node.is(ops::add) || node.is(ops::subtract);
      if (!adds || !std::ranges::all_of(operands, can_be_added)) return std::nullopt;
      return NodeSplit{Shares(2, Share::term()), {Share::term()}};
    }
    NodeSplit split{{}, {Share::term()}};
    for (const Share& share : operands) split.operands.push_back(needed_as(share));
    return split;
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_rows()) continue;
    if (auto split = along(node, true, i, operands[i])) return split;
  }
  return std::nullopt;
}

std::optional<NodeSplit> Follower::backwards(const Need& result) const {
  const Node& node = graph_.producer(result.value);
  const size_t index = result.value - node.results[0];
  if (node.is(ops::parameter) || !result.share.is_rows()) return std::nullopt;
  if (!node.is(ops::repeat)) return along(node, false, index, result.share);
  Shares operands(node.operands.size());
  operands[index] = result.share;
  return through_loop(node, operands);
}

Share Follower::unsplit(const Node& node, const Shares& operands) const {
  const bool keeps_zeros = node.op->has(kView) || node.op->has(kMarker) || node.is(ops::convert);
  const bool is_zeros = node.is(ops::constant) ? node.attrs.integer("bits") == 0
                                               : keeps_zeros && operands[0].kind == Kind::Zeros;
  return {is_zeros ? Kind::Zeros : Kind::Whole};
}

// `rows` is the share of the operand, or else of the result, that has this index.
std::optional<NodeSplit> Follower::along(const Node& node, bool is_operand, size_t index,
                                         const Share& rows) const {
  if (node.is(ops::slice) || node.is(ops::update_slice)) return along_pieces(node, rows);
  if (node.is(ops::reshape)) {
    const Shape& from = graph_.shape(node.operands[0]);
    const Shape& to = graph_.shape(node.results[0]);
    const auto other = reshaped(rows, is_operand ? from : to, is_operand ? to : from, rows_);
    if (!other) return std::nullopt;
    return NodeSplit{{is_operand ? rows : *other}, {is_operand ? *other : rows}};
  }
  const FactorRule rule = node.op->factors(graph_, node);
  const TensorRule& tensor = (is_operand ? rule.operands : rule.results)[index];
  return along_factor(graph_, node, rule, tensor[rows.dim].factor, rows.inner);
}

// A slice or a concatenation may take the rows' dimension in whole sets of rows.
std::optional<NodeSplit> Follower::along_pieces(const Node& node, const Share& rows) const {
  const int64_t set = rows_ * rows.inner;
  const auto has_sets = [&](ValueId value) { return graph_.shape(value)[rows.dim] % set == 0; };
  if (!std::ranges::all_of(node.operands, has_sets) || !has_sets(node.results[0])) {
    return std::nullopt;
  }
  const Ints& starts = node.attrs.ints("starts");
  const size_t rank = graph_.shape(node.results[0]).size();
  for (size_t i = rows.dim; i < starts.size(); i += rank) {
    if (starts[i] % set != 0 || node.attrs.ints("steps")[i] != 1) return std::nullopt;
  }
  return NodeSplit{Shares(node.operands.size(), rows), {rows}};
}

std::optional<NodeSplit> Follower::through_loop(const Node& node, const Shares& operands) const {
  const Graph& body = *node.attrs.get<Region>("body");
  const Follower follower(body, rows_);
  Shares inputs = operands;
  BodyShares shares(body, follower, inputs);
  while (widen_carries(inputs, operands, shares_of(body.outputs(), shares.values))) {
    shares = BodyShares(body, follower, inputs);
  }
  if (!shares.is_possible || (is_conditional(node) && !inputs[0].is_whole())) return std::nullopt;

  NodeSplit split;
  BodySplit inside;
  for (size_t i = 0; i < inputs.size(); ++i) {
    // A sum that starts from zeros takes those as they are.
    const bool is_zeros = operands[i].kind == Kind::Zeros && inputs[i].is_term();
    split.operands.push_back(is_zeros ? Share{} : needed_as(inputs[i]));
    if (i >= node.results.size()) continue;
    const Share& next = shares.values[body.outputs()[i]];
    if (!can_hand_on(next, inputs[i])) return std::nullopt;
    split.results.push_back(needed_as(inputs[i]));
    inside.outputs.push_back(
        {body.outputs()[i], needed_as(inputs[i].is_rows() ? inputs[i] : next)});
  }
  const auto split_for = [&](const Need& need) -> std::optional<NodeSplit> {
    const Node& producer = body.producer(need.value);
    const auto own = shares.splits.find(body.producer_id(need.value));
    if (need.share != needed_as(shares.values[need.value])) {
      return own == shares.splits.end() ? follower.backwards(need) : std::nullopt;
    }
    if (producer.is(ops::parameter)) return NodeSplit{{}, {need.share}};
    return own != shares.splits.end() ? own->second : NodeSplit::whole(producer);
  };
  // The rows that nothing gives are looked up, in values that may need more such rows.
  for (std::vector<Need> wanted = inside.outputs;;) {
    inside.work = work_for(body, wanted, split_for);
    const size_t known = wanted.size();
    for (const Need& need : inside.work.inputs) {
      if (!shares.values[need.value].is_whole()) return std::nullopt;
      if (!contains(wanted, Need{need.value})) wanted.push_back({need.value});
    }
    if (wanted.size() == known) break;
  }
  // An operand of which only rows are read is better given as those.
  Shares narrower = operands;
  for (const auto& [value, share] : inside.work.inputs) {
    const Node& producer = body.producer(value);
    if (producer.is(ops::parameter) && share.is_rows())
      narrower[producer.attrs.integer("index")] = share;
  }
  if (narrower != operands) {
    if (std::optional<NodeSplit> better = through_loop(node, narrower)) return better;
  }
  split.body = std::make_shared<const BodySplit>(std::move(inside));
  return split;
}

Shares shares_of(const Values& values, const Shares& all) {
  Shares shares;
  for (ValueId value : values) shares.push_back(all[value]);
  return shares;
}

const Node* first_to_mix_rows(const Graph& graph, int64_t rows) {
  const Follower follower(graph, rows);
  Shares shares(graph.value_count());
  shares[graph.inputs()[0]] = Share::rows(0);
  for (const Node& node : graph.nodes()) {
    const Shares operands = shares_of(node.operands, shares);
    if (std::ranges::all_of(operands, &Share::is_whole)) continue;
    const std::optional<NodeSplit> split = follower.forwards(node, operands);
    if (!split || std::ranges::any_of(split->results, &Share::is_term)) return &node;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].is_rows() && split->operands[i] != operands[i]) return &node;
    }
    for (size_t i = 0; i < node.results.size(); ++i) shares[node.results[i]] = split->results[i];
  }
  return nullptr;
}

bool has_heavy_work(const Node& node) {
  if (!node.is(ops::repeat)) return node.op->has(kHeavy);
  return std::ranges::any_of(node.attrs.get<Region>("body")->nodes(), has_heavy_work);
}

}  // namespace shardwise::compiler
