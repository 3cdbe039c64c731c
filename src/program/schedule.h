#pragma once

#include <cstdint>
#include <string_view>

namespace shardwise {

// The order in which each stage of a pipeline works through its microbatches.
enum class Schedule : uint8_t { GPipe, OneForwardOneBackward, Interleaved, ZeroBubble };

// "gpipe", "1f1b", "interleaved" or "zero-bubble".
std::string_view name_of(Schedule schedule);

// ShardingError for any other name.
Schedule schedule_named(std::string_view name);

}  // namespace shardwise
