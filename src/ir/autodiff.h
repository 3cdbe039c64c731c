#pragma once

#include "ir/graph.h"

namespace shardwise::ir {

// Appends to `graph` the nodes that compute the gradient of `output`, a floating scalar, by each of
// the floating values `inputs`, and returns those gradients. Nodes that are there stay as they are.
// An input that the output does not depend on gets zeros.
Values differentiate(Graph& graph, ValueId output, const Values& inputs);

}  // namespace shardwise::ir
