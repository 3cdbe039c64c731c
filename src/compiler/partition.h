#pragma once

#include "ir/graph.h"

namespace shardwise::compiler {

// Turns a propagated graph into one whose nodes each device can run on its own boxes, with
// exchanges between them. Inputs and outputs keep their layouts; markers go.
//
// For each node it takes the placement that moves the fewest bytes, except that heavy work stays
// with its activations. Terms of a split sum are combined at once, or after they were added to
// other terms; 16-bit terms are kept in float32.
//
//   h<_, model> @ down<model, _>   ->   dot, then exchange {reduced=[model]}
ir::Graph partition(const ir::Graph& graph);

}  // namespace shardwise::compiler
