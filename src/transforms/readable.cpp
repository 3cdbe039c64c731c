#include "transforms/readable.h"

#include "ir/ops.h"
#include "lazy/extraction.h"
#include "lazy/handle.h"

namespace shardwise {
namespace {

bool is_only_planned(const lazy::Value& value) {
  return value.lineage.mesh && value.lineage.mesh->backend();
}

}  // namespace

bool has_value(const Tensor& x) {
  const lazy::ValuePtr value = lazy::value_of(x);
  return !value->lineage.trace && !value->lineage.is_placeholder;
}

Tensor off_planning_mesh(const Tensor& x) {
  const lazy::ValuePtr root = lazy::value_of(x);
  if (!has_value(x) || !is_only_planned(*root)) return x;

  ir::Graph graph;
  lazy::Values inputs;
  {
    const auto lock = lazy::lock_graph();
    lazy::Extraction extraction({root}, [](const lazy::Value& value) {
      return is_only_planned(value) && (value.original || value.contents.producer);
    });
    inputs = extraction.inputs;
    graph = extraction.take_graph({root});
  }

  lazy::Values values(graph.value_count());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto source = lazy::contents_of(inputs[i]).source;
    values[graph.inputs()[i]] = source ? lazy::virtual_value(source) : inputs[i];
  }
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::ops::parameter)) continue;
    lazy::Values operands;
    for (ir::ValueId operand : node.operands) operands.push_back(values[operand]);
    const bool only_marks = node.op->has(ir::kMarker) || node.is(ir::ops::constrain_value);
    const lazy::Values results =
        only_marks ? lazy::Values{operands[0]}
                   : lazy::add_node("read", *node.op, std::move(operands), node.attrs,
                                    graph.types(node.results), node.source);
    for (size_t i = 0; i < results.size(); ++i) values[node.results[i]] = results[i];
  }
  return lazy::make_tensor({values[graph.outputs()[0]]});
}

}  // namespace shardwise
