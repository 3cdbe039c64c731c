#pragma once

#include "ir/graph.h"

namespace shardwise::ir {

// Throws an Error that names the first node that is not legal: an operand that comes later, a type
// that the shape rule does not give, or a layout that does not tile its tensor.
void verify(const Graph& graph);

// The same for a partitioned graph. Every value has a layout, no marker is left, and the boxes of
// each node are those that its factor rule asks for.
void verify_partitioned(const Graph& graph);

}  // namespace shardwise::ir
