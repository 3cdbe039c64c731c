#pragma once

#include <optional>

#include "ir/graph.h"
#include "program/target.h"

namespace shardwise::compiler {

// Decomposes each composite of a propagated graph that the target has no kernel for, or whose
// kernel would have to gather a dimension. The new nodes have no layouts yet. Nothing, if none
// needs it.
// A reshape of a few long rows that are spread over many devices is taken apart as well.
//
//   softmax(x<_, model>) {axis=1}   ->   max, subtract, exp, sum, divide
std::optional<ir::Graph> expand(const ir::Graph& graph, const Target& target);

}  // namespace shardwise::compiler
