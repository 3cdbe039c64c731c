#pragma once

#include <cstdint>
#include <vector>

#include "mesh/box.h"

namespace shardwise {

// Cuts a box into boxes of at most that many elements, which follow each other in its row-major
// order. None is empty.
//
//   3 x 4 by 8: rows 0-1 and row 2.   By 3: the first three elements of row 0, its last, and so on.
std::vector<Box> slabs_of(const Box& box, int64_t max_elements);

}  // namespace shardwise
