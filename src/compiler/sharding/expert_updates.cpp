#include "compiler/sharding/expert_updates.h"

#include <algorithm>

#include "compiler/value_kinds.h"
#include "ir/experts.h"
#include "ir/grouped.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// By value, whether only light ops lie between it and a mixture's params, routed or not.
std::vector<bool> sources_of_experts(const Graph& graph) {
  std::vector<bool> is_source(graph.value_count());
  for (NodeId id = graph.node_count(); id-- > 0;) {
    const Node& node = graph.node(id);
    if (is_mixture(*node.op)) {
      for (int64_t i = kFirstParam; has_experts(node.attrs, i); ++i) {
        is_source[node.operands[i]] = true;
      }
    } else if (node.is(ops::grouped_dot)) {
      is_source[node.operands[1]] = true;
    } else if (node.is(ops::repeat) && has_mixture(*node.attrs.get<Region>("body"))) {
      const Graph& body = *node.attrs.get<Region>("body");
      const std::vector<bool> inside = sources_of_experts(body);
      for (size_t i = 0; i < node.operands.size(); ++i) {
        if (inside[body.inputs()[i]]) is_source[node.operands[i]] = true;
      }
    } else if (is_light(node) && is_source[node.results[0]]) {
      for (ValueId x : node.operands) is_source[x] = true;
    }
  }
  return is_source;
}

}  // namespace

std::vector<bool> updates_of_experts(const Graph& graph, const Precedence& precedence) {
  const std::vector<bool> is_source = sources_of_experts(graph);
  const auto is_weight = [&](ValueId x) {
    return !precedence.is_activation(x) && !graph.producer(x).op->has(kFree);
  };
  std::vector<bool> is_added(graph.value_count());
  std::vector<bool> is_update(graph.value_count());
  for (NodeId id = graph.node_count(); id-- > 0;) {
    const Node& node = graph.node(id);
    const ValueId y = node.results[0];
    if (!is_source[y]) continue;
    is_update[y] = node.is(ops::dot) && is_added[y];
    const bool adds = node.is(ops::add) && std::ranges::any_of(node.operands, is_weight);
    if (!adds && !(is_added[y] && is_light(node))) continue;
    for (ValueId x : node.operands) is_added[x] = true;
  }
  return is_update;
}

}  // namespace shardwise::compiler
