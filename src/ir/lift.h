#pragma once

#include <optional>
#include <vector>

#include "ir/stacked.h"

// Turns what one entry does, be it a device of a shard_map or an example of a vmap, into nodes that
// do it for all entries at once. A value gets a leading dimension only once it varies.
//
//   For 7 examples x of shape (4,) that share a w of shape (4, 3), the local dot "k,kj->j" becomes
//   the global "bk,kj->bj".
namespace shardwise::ir {

using Stack = std::vector<Stacked>;

// Emits the global form of `local` on these inputs, and returns its outputs.
Stack lift(Builder& builder, const Stacking& stacking, const Graph& local, const Stack& inputs);

// A local node, as the rule that lifts it sees it.
struct LocalNode {
  Builder& builder;
  const Stacking& stacking;
  const Op& op;
  const Attrs& attrs;
  Stack operands;
  Types types;       // the local types of its results
  AxisSet axes = 0;  // over which any operand varies
};

// Emits the global form of one node.
Stack lift_node(LocalNode node);

using LiftRule = Stack (*)(const LocalNode& node);

// The rules, by family. The first two give nothing for an op of another family.
std::optional<Stack> lift_region_op(const LocalNode& node);   // lift_regions.cpp
std::optional<Stack> lift_collective(const LocalNode& node);  // lift_collectives.cpp
Stack lift_tensor_op(LocalNode node);                         // lift_tensors.cpp
Stack lift_experts(const LocalNode& node);                    // lift_experts.cpp

// For a node whose operands all entries share.
Stack lift_unchanged(const LocalNode& node);

Vals values_of(const Stack& stack);
Stack with_axes(const Vals& values, AxisSet axes);

}  // namespace shardwise::ir
