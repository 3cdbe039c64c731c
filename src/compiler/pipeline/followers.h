#pragma once

#include <vector>

#include "compiler/pipeline/units.h"

namespace shardwise::compiler {

// What belongs on a unit's stage, though the step at hand may gain nothing by that. A later one
// would, since it finds the gradient and the optimizer's state beside the weight.
struct Followers {
  std::vector<ir::NodeId> nodes;  // that give the weight's gradient, or one of these outputs
  std::vector<size_t> outputs;    // its next value or, if it is tied, its gradient and state
};

// By unit.
std::vector<Followers> find_followers(const FlatGraph& flat, const Units& units);

}  // namespace shardwise::compiler
