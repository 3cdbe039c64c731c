#include "compiler/value_kinds.h"

#include <algorithm>

#include "ir/ops.h"

namespace shardwise::compiler {

namespace {

// A dynamic slice of length one has a list of one index.
bool is_one_index(const Shape& indices) { return indices.empty() || indices == Shape{1}; }

}  // namespace

bool is_light(const ir::Node& node) {
  return node.op->has(ir::kElementwise) || node.op->has(ir::kView) || node.op->has(ir::kMarker);
}

std::vector<ValueKind> value_kinds(const ir::Graph& graph) {
  std::vector<ValueKind> kinds(graph.value_count());
  for (const ir::Node& node : graph.nodes()) {
    ValueKind kind = ValueKind::Activation;
    if (node.is(ir::ops::parameter)) {
      kind = node.attrs.flag("activation") ? ValueKind::Activation : ValueKind::Weight;
    } else if (node.op->has(ir::kFree)) {
      kind = ValueKind::Broadcast;
    } else if (node.is(ir::ops::gather) && is_one_index(graph.shape(node.operands[1]))) {
      kind = kinds[node.operands[0]];  // one layer of a stack
    } else if (node.op->has(ir::kElementwise) || node.op->has(ir::kView) ||
               node.op->has(ir::kMarker)) {
      kind = node.op->has(ir::kView) ? ValueKind::Broadcast : ValueKind::Weight;
      for (ir::ValueId operand : node.operands) kind = std::min(kind, kinds[operand]);
    }
    for (ir::ValueId result : node.results) kinds[result] = kind;
  }
  return kinds;
}

}  // namespace shardwise::compiler
