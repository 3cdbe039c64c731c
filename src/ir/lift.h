#pragma once

#include <vector>

#include "ir/stacked.h"

// Turns what one device does, collectives included, into ordinary nodes on global tensors.
namespace shardwise::ir {

using Stack = std::vector<Stacked>;

// Emits the global form of `local` on these inputs, and returns its outputs.
Stack lift(Builder& builder, const Mesh& mesh, const Graph& local, const Stack& inputs);

// A local node, as the rule that lifts it sees it.
struct LocalNode {
  Builder& builder;
  const Mesh& mesh;
  const Op& op;
  const Attrs& attrs;
  Stack operands;
  AxisSet axes = 0;  // over which any of them varies
};

using LiftRule = Stack (*)(const LocalNode& node);

// The rule for that op, or null.
LiftRule tensor_rule(const Op& op);      // lift_tensors.cpp; for operands of which some vary
LiftRule collective_rule(const Op& op);  // lift_collectives.cpp

Vals values_of(const Stack& stack);
Stack with_axes(const Vals& values, AxisSet axes);

}  // namespace shardwise::ir
