#include "program/schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace shardwise {
namespace {

constexpr std::array<std::string_view, 4> kNames = {"gpipe", "1f1b", "interleaved", "zero-bubble"};

}  // namespace

std::string_view name_of(Schedule schedule) { return kNames[static_cast<size_t>(schedule)]; }

Schedule schedule_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    fail<ShardingError>(
        R"(schedule: there is no schedule "{}". Give one of "{}", or none for the fastest.)", name,
        fmt::join(kNames, R"(", ")"));
  }
  return static_cast<Schedule>(found - kNames.begin());
}

}  // namespace shardwise
