#pragma once

#include <optional>

#include "ir/graph.h"
#include "program/target.h"

namespace shardwise::compiler {

// Writes out the nodes of a propagated graph whose rows travel by run-time counts: every mixture of
// experts, and lookups in a table that is split, and no smaller than all that is looked up. There
// is no result if it has none. The new graph must be simplified, legalized and propagated again.
//
// Tokens travel along the axes that cut the experts, one by one or all gathered, whichever is
// faster. Axes that cut other dimensions of the params gather those, if they cut the tokens too,
// and otherwise split the products.
std::optional<ir::Graph> route(const ir::Graph& graph, const Target& target);

}  // namespace shardwise::compiler
