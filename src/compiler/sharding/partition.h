#pragma once

#include <map>
#include <vector>

#include "ir/graph.h"
#include "program/platform.h"

namespace shardwise::compiler {

// A copy that was fetched serves the next reader, if that comes within this many steps.
constexpr int kNearSteps = 8;

// What the search has settled besides the layouts of values.
struct Decisions {
  std::vector<const Layout*> factor_layouts;  // by node: its Placement, or null
  std::vector<int> steps;                     // by node: about when it runs
  std::map<ir::NodeId, ir::Region> bodies;    // of loops, already partitioned

  // Copies to fetch before a node, for it and its neighbours in time.
  std::multimap<ir::NodeId, std::pair<ir::ValueId, const Layout*>> shared;
};

// Turns a propagated graph into one whose nodes each device can run on its own boxes, with
// exchanges between them. Inputs and outputs keep their layouts; markers go.
//
// For each node it takes the placement that moves the fewest bytes, except that heavy work stays
// with its activations. Terms of a split sum are combined at once, in the dtype that
// partial_sums.h gives; defer_reductions may then merge those exchanges. A weight is gathered for
// each use, but a recomputation leaves its copy to the backward pass.
//
//   h<_, model> @ down<model, _>   ->   dot, then exchange {reduced=[model]}
//
// With `decisions`, it chooses nothing, and a copy of a value in another layout is dropped after
// kNearSteps.
ir::Graph partition(const ir::Graph& graph, const Platform& platform = {},
                    const Decisions* decisions = nullptr);

// The same for the body of `repeat`. A sum that the loop only adds up is taken to be reduced once
// for all trips, as defer_reductions will have it.
ir::Graph partition_body(const ir::Graph& body, const Platform& platform, const ir::Node& repeat);

}  // namespace shardwise::compiler
