#pragma once

#include <vector>

#include "base/shape.h"

namespace shardwise::ir {

// Dimensions of a reshape's operand and result that hold the same elements.
struct ReshapeGroup {
  Ints from;
  Ints to;
};

// The smallest such groups, in order, for shapes with equal, positive element counts. A dimension
// of length 1 is in no group, unless it faces another.
//
//   (4, 6, 1, 5) -> (2, 2, 30):   {0} -> {0, 1}, {1, 3} -> {2}
std::vector<ReshapeGroup> reshape_groups(const Shape& from, const Shape& to);

}  // namespace shardwise::ir
