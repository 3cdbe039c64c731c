#pragma once

#include <cstdint>
#include <vector>

#include "mesh/exchange.h"

namespace shardwise {

// How devices that need the same reduced box divide the work: along `axes`, by cutting `dim`.
struct Shares {
  std::vector<int> axes;
  int64_t count = 1;
  size_t dim = 0;

  Box of(Box box, int64_t share) const {
    if (count > 1) box[dim] = fair_share(box[dim], share, count);
    return box;
  }

  // What the device at `position` takes from the operand.
  Box taken_by(const Layout& to, int position) const {
    return of(to.box(position), part_at(to.mesh, axes, position));
  }
};

Shares shares_of(const Exchange& exchange);

}  // namespace shardwise
