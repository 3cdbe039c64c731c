#pragma once

#include "ir/graph.h"

namespace shardwise::compiler {

// Has devices add up their own terms first, so that fewer exchanges finish a sum. The graph is
// partitioned, and so are the bodies of its loops. Terms pass through views, casts and scalings, as
// long as nothing else reads the values between.
//
// - Sums that are added to each other share one exchange.
// - A sum that is only read in part is reduce-scattered (see narrow_sums.h).
// - A carry that a loop only adds to is an *accumulator*. Along the axes that do not split it, it
//   holds each device's own terms, and is reduced once, after the loop. So is a stack that an inner
//   loop fills row by row, if it is then added to an accumulator.
//
//   repeat { g += all_reduce(x.T @ dy) }   ->   repeat { g += x.T @ dy }, then all_reduce(g)
ir::Graph defer_reductions(const ir::Graph& graph);

}  // namespace shardwise::compiler
