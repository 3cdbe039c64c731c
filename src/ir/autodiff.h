#pragma once

#include <functional>

#include "ir/builder.h"
#include "ir/graph.h"

namespace shardwise::ir {

// Appends to `graph` the nodes that compute the gradient of `output`, a floating scalar, by each of
// the floating values `inputs`, and returns those gradients. Nodes that are there stay as they are.
// An input that the output does not depend on gets zeros.
Values differentiate(Graph& graph, ValueId output, const Values& inputs);

struct Seed {
  ValueId output = kNoValue;
  ValueId gradient = kNoValue;  // by that output, and of its type
};

// Like differentiate, but for any outputs, given the gradients by them. An input that no output
// depends on, or that is kNoValue itself, gets kNoValue.
Values pull_back(Graph& graph, const std::vector<Seed>& seeds, const Values& inputs);

// Emits the gradients of `forward(operands)` by the `wanted` operands, or zeros, where operand
// `seed` is the gradient by its result. They are taken in a graph of their own, so the operands may
// repeat or depend on each other.
Vals pull_back_apart(Builder& builder, const Vals& operands, size_t seed, const Ints& wanted,
                     const std::function<Val(Builder&, const Vals&)>& forward);

}  // namespace shardwise::ir
