#pragma once

#include <optional>

#include "ir/graph.h"

namespace shardwise::compiler {

// Finds sums in a partitioned graph, or in the bodies of its loops, of which every device gets more
// than it reads. Each is narrowed at once, so that its exchange can become a reduce-scatter. The
// elementwise work on it, and reductions to a scalar, are then done on the parts. Returns nothing
// if there is no such sum.
//
// That is a gradient which is clipped by its norm, and then meets split optimizer state:
//
//   g = all_reduce(t), n = sum(g * g), narrow(g / n)
//     ->   p = narrow(all_reduce(t)), n = all_reduce(sum(p * p)), p / n
std::optional<ir::Graph> narrow_sums(const ir::Graph& graph);

}  // namespace shardwise::compiler
