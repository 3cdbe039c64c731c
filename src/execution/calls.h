#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "execution/computation.h"

namespace shardwise::execution {

// The Computation of a graph that was taken from the lazy graph, with its spent inputs offered to
// its outputs. `call` nodes are inlined first. The last few such Computations are kept, so that a
// step that comes again costs time for its calls, and not for the nodes inside them.
std::shared_ptr<const Computation> computation_of(ir::Graph graph, const std::optional<Mesh>& mesh,
                                                  const std::vector<bool>& is_spent,
                                                  std::vector<std::optional<int>> output_stages);

}  // namespace shardwise::execution
