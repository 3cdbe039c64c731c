#include "compiler/rewrite.h"

#include "ir/ops.h"

namespace shardwise::compiler {

using ir::Graph;
using ir::Node;
using ir::NodeId;
using ir::ValueId;
using ir::Values;

namespace {

std::vector<bool> live_nodes(const Graph& graph) {
  std::vector<bool> is_live(graph.node_count());
  for (ValueId input : graph.inputs()) is_live[graph.producer_id(input)] = true;
  for (ValueId output : graph.outputs()) is_live[graph.producer_id(output)] = true;
  for (NodeId id = graph.node_count(); id-- > 0;) {
    if (!is_live[id]) continue;
    for (ValueId operand : graph.node(id).operands) is_live[graph.producer_id(operand)] = true;
  }
  return is_live;
}

}  // namespace

std::vector<int> use_counts(const Graph& graph) {
  const std::vector<bool> is_live = live_nodes(graph);
  std::vector<int> counts(graph.value_count());
  for (ValueId output : graph.outputs()) ++counts[output];
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (!is_live[id]) continue;
    for (ValueId operand : graph.node(id).operands) ++counts[operand];
  }
  return counts;
}

void rewrite(const Graph& from, Graph& to, const NodeRewrite& rewrite_node) {
  rewrite(from, to, rewrite_node, from.inputs());
}

void rewrite(const Graph& from, Graph& to, const NodeRewrite& rewrite_node, const Values& inputs) {
  Values mapped(from.value_count(), ir::kNoValue);
  const auto map_all = [&](Values values) {
    for (ValueId& value : values) value = mapped[value];
    return values;
  };
  for (ValueId input : inputs) {
    mapped[input] = to.add_input(from.type(input), from.producer(input).attrs.flag("activation"));
    if (from.has_layout(input)) to.set_layout(mapped[input], from.layout(input));
  }
  const std::vector<bool> is_live = live_nodes(from);
  for (NodeId id = 0; id < from.node_count(); ++id) {
    const Node& node = from.node(id);
    if (!is_live[id] || node.is(ir::ops::parameter)) continue;
    const Values results = rewrite_node(node, map_all(node.operands));
    for (size_t i = 0; i < results.size(); ++i) mapped[node.results[i]] = results[i];
  }
  to.set_outputs(map_all(from.outputs()));
}

Values copy_node(const Graph& from, Graph& to, const Node& node, const Values& operands) {
  const NodeId id = to.add(*node.op, operands, node.attrs, from.types(node.results), node.source);
  to.set_reason(id, node.reason);
  const Values& results = to.node(id).results;
  for (size_t i = 0; i < results.size(); ++i) {
    if (from.has_layout(node.results[i])) to.set_layout(results[i], from.layout(node.results[i]));
  }
  return results;
}

Graph without_dead_nodes(const Graph& graph) {
  Graph result;
  rewrite(graph, result, [&](const Node& node, const Values& operands) {
    return copy_node(graph, result, node, operands);
  });
  return result;
}

}  // namespace shardwise::compiler
