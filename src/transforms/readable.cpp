#include "transforms/readable.h"

#include "ir/ops.h"
#include "lazy/extraction.h"
#include "lazy/handle.h"

namespace shardwise {
namespace {

bool is_only_planned(const lazy::Value& value) {
  return value.lineage.mesh && value.lineage.mesh->backend();
}

constexpr int kMaxDepth = 12;  // of the nodes that counts_up looks through

// The difference between neighbours along the last dimension, if it is the same everywhere.
std::optional<int64_t> step_of(const lazy::ValuePtr& value, int depth) {
  const lazy::NodePtr node = lazy::contents_of(lazy::resolve(value)).producer;
  const Shape& shape = value->type->shape;
  if (!node || depth > kMaxDepth || value->type->dtype != DType::Int64) return std::nullopt;
  if (node->op == &ir::ops::iota) return 1;
  if (node->operands.empty()) return std::nullopt;

  const lazy::ValuePtr& first = node->operands[0];
  const Shape& from = first->type->shape;
  const bool keeps_length = !from.empty() && from.back() == shape.back();
  if (node->op == &ir::ops::broadcast) {
    const bool is_kept = keeps_length && node->attrs.ints("dims").back() == std::ssize(shape) - 1;
    return is_kept ? step_of(first, depth + 1) : 0;
  }
  if (node->op == &ir::ops::add) {
    const std::optional<int64_t> a = step_of(first, depth + 1);
    const std::optional<int64_t> b = a ? step_of(node->operands[1], depth + 1) : std::nullopt;
    return a && b ? std::optional(*a + *b) : std::nullopt;
  }
  const bool keeps_rows = node->op == &ir::ops::reshape || node->op->has(ir::kMarker);
  return keeps_rows && keeps_length ? step_of(first, depth + 1) : std::nullopt;
}

}  // namespace

bool counts_up(const Tensor& x) {
  return x.ndim() > 0 && (x.shape().back() <= 1 || step_of(lazy::value_of(x), 0) == 1);
}

bool has_value(const Tensor& x) {
  const lazy::ValuePtr value = lazy::value_of(x);
  return !value->lineage.trace && !value->lineage.is_placeholder;
}

bool is_stored(const Tensor& x) {
  const lazy::Contents contents = lazy::contents_of(lazy::resolve(lazy::value_of(x)));
  return has_value(x) && (contents.source || contents.resident);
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
