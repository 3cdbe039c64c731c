#include "ir/reshape_groups.h"

namespace shardwise::ir {

std::vector<ReshapeGroup> reshape_groups(const Shape& from, const Shape& to) {
  std::vector<ReshapeGroup> groups;
  int64_t i = 0;
  int64_t j = 0;
  while (i < std::ssize(from) && j < std::ssize(to)) {
    if ((from[i] == 1) != (to[j] == 1)) {
      ++(from[i] == 1 ? i : j);
      continue;
    }
    ReshapeGroup& group = groups.emplace_back(ReshapeGroup{{i}, {j}});
    int64_t held = from[i++];
    int64_t made = to[j++];
    while (held != made) {
      if (held < made) {
        if (from[i] != 1) group.from.push_back(i);
        held *= from[i++];
      } else {
        if (to[j] != 1) group.to.push_back(j);
        made *= to[j++];
      }
    }
  }
  return groups;
}

}  // namespace shardwise::ir
