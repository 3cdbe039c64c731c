#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise {

// Meetings in one room happen in the same order in every process. Those in different rooms may be
// held at the same time, by different threads.
enum class Room : uint8_t { Main, Saves };

// Gives `mine` to every process, and returns what each gave, by process index. PeerError if one of
// them does not come within SHARDWISE_TIMEOUT, or comes with another `purpose`.
std::vector<std::string> meet(Room room, std::string_view purpose, std::string mine = {});

}  // namespace shardwise
