#include "runtime/meeting.h"

namespace shardwise {

std::vector<std::string> meet(Room /*room*/, std::string_view /*purpose*/, std::string mine) {
  return {std::move(mine)};
}

}  // namespace shardwise
