#include "ir/lift.h"

#include <utility>

namespace shardwise::ir {
namespace {

// One device has no layouts: in a shard_map, these markers come only from the annotations of
// tensors that are closed over. In a vmap, a layout says nothing of how the examples are split.
Stacked lift_layout_marker(const LocalNode& node) {
  const Stacked& x = node.operands[0];
  if (node.stacking.mesh) return x;
  Attrs attrs = node.attrs;
  if (&node.op == &ops::shard_like) {
    if (x.axes != node.operands[1].axes) return x;
  } else if (x.axes != 0) {
    const auto& local = node.attrs.get<Sharding>("sharding");
    Spec spec = local.spec();
    spec.insert(spec.begin(), Split{.any = true});
    attrs = attrs.with("sharding", Sharding(local.mesh(), spec, x.value.shape(), "vmap"));
  }
  return {node.builder.emit(node.op, values_of(node.operands), attrs), x.axes};
}

}  // namespace

Stack lift_node(LocalNode node) {
  // In a shard_map, even a region whose operands are shared may hold collectives.
  if (node.axes == 0 && !node.stacking.mesh && !node.stacking.active) return lift_unchanged(node);
  const Op* op = &node.op;
  if (op == &ops::constrain || op == &ops::constrain_value || op == &ops::shard_like) {
    return {lift_layout_marker(node)};
  }
  if (std::optional<Stack> results = lift_region_op(node)) return std::move(*results);
  if (std::optional<Stack> results = lift_collective(node)) return std::move(*results);
  return lift_tensor_op(std::move(node));
}

Vals values_of(const Stack& stack) {
  Vals values;
  for (const Stacked& x : stack) values.push_back(x.value);
  return values;
}

Stack with_axes(const Vals& values, AxisSet axes) {
  Stack stack;
  for (const Val& value : values) stack.push_back({value, axes});
  return stack;
}

Stack lift_unchanged(const LocalNode& node) {
  return with_axes(node.builder.emit_all(node.op, values_of(node.operands), node.attrs), 0);
}

Stack lift(Builder& builder, const Stacking& stacking, const Graph& local, const Stack& inputs) {
  Stack lifted(local.value_count(), {Val(builder, kNoValue)});
  const auto lifted_all = [&](const Values& values) {
    Stack stack;
    for (ValueId value : values) stack.push_back(lifted[value]);
    return stack;
  };
  for (size_t i = 0; i < inputs.size(); ++i) lifted[local.inputs()[i]] = inputs[i];

  const Source outer = builder.source();
  for (const Node& node : local.nodes()) {
    if (node.is(ops::parameter)) continue;
    builder.set_source(node.source.is_known() ? node.source : outer);
    LocalNode seen{builder,
                   stacking,
                   *node.op,
                   node.attrs,
                   lifted_all(node.operands),
                   local.types(node.results)};
    for (const Stacked& operand : seen.operands) seen.axes |= operand.axes;
    const Stack results = lift_node(std::move(seen));
    for (size_t i = 0; i < results.size(); ++i) lifted[node.results[i]] = results[i];
  }
  builder.set_source(outer);
  return lifted_all(local.outputs());
}

}  // namespace shardwise::ir
