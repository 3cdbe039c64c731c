#pragma once

#include <string>

#include "ir/graph.h"

namespace shardwise::ir {

// One line per node, with layouts where values have them:
//
//   %0 = parameter : float32[4,6] <x, _>
//   %1 = constant 0.5 : float32[] <>
//   %2 = reduce %0 {axes=[1] reducer=sum} : float32[4] <x>
//   return %2
//
// Among attributes, text is quoted, a real number has a point or an exponent, and a sharding looks
// like a layout, with "?" for a dimension that is left open.
std::string to_string(const Graph& graph);

}  // namespace shardwise::ir
