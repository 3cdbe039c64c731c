#pragma once

#include <fmt/core.h>

#include <utility>

#include "shardwise/error.h"

namespace shardwise {

// Throws an E with a formatted message: fail<ShapeError>("matmul: {} and {} ...", a, b).
template <class E, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

// For what must hold unless Shardwise itself is wrong. Checked in every build.
inline void ensure(bool condition, const char* what) {
  if (!condition) fail<Error>("internal error: {}. This is a bug in Shardwise.", what);
}

}  // namespace shardwise
