#pragma once

#include <optional>

#include "ir/graph.h"

namespace shardwise::compiler {

// The gradient of JAX's scan stacks all the *residuals* of each trip, for a later loop to read row
// by row. This stacks only the carries, and has the later loop compute each row again, at any depth
// of a simplified graph. There is no result if no loop would then store less.
//
//   for i: h = x @ w[i]; hs[i] = h; x = f(h)          for i: xs[i] = x; x = f(x @ w[i])
//   for j: g(hs[j])                             ->    for j: g(xs[j] @ w[j])
std::optional<ir::Graph> recompute_stacks(const ir::Graph& graph);

}  // namespace shardwise::compiler
