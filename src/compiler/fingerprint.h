#pragma once

#include "base/hash.h"
#include "ir/graph.h"

namespace shardwise::compiler {

// Equal for `repeat` nodes that compile to the same body: they agree in the body's nodes, layouts
// and source lines, and in their operands' layouts. A model's layers often have such loops, and one
// then serves for all.
Digest fingerprint_of(const ir::Graph& graph, const ir::Node& repeat);

}  // namespace shardwise::compiler
