#pragma once

#include <optional>

#include "ir/graph.h"

namespace shardwise::compiler {

// Decomposes each composite of a propagated graph whose kernel would have to gather a dimension.
// The new nodes have no layouts yet. Returns nothing if no node needs it.
//
// Attention's gradient stops summing over groups of query heads where a cut separates the heads of
// a group, or wherever the sequence is whole if `layouts_may_change`, as they do in the search. A
// reshape of a few long rows that are spread over many devices is taken apart as well.
//
//   softmax(x<_, model>) {axis=1}   ->   max, subtract, exp, sum, divide
std::optional<ir::Graph> expand(const ir::Graph& graph, bool layouts_may_change = false);

}  // namespace shardwise::compiler
