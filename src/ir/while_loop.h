#pragma once

#include <cstdint>

#include "ir/op.h"

// Loops that end on a condition.
namespace shardwise::ir {

// The `trips` of a `repeat` whose carry 0 is a bool scalar, and which runs for as long as that is
// true. It is read before each trip, the first too. A scalar is whole on every device, so each
// reads its own and all agree.
constexpr int64_t kWhileTrue = -1;

// The same for a branch of a `cond`, whose body always returns false.
constexpr int64_t kOnceIfTrue = -2;

// The same for the rounds after the first that an uneven routing needs. Plans count none.
constexpr int64_t kWhileOverflowing = -3;

inline bool is_conditional(const Node& repeat) { return repeat.attrs.integer("trips") < 0; }

// The trips of a counted `repeat`, and one for any other: its body must be ready to run.
inline int64_t fixed_trips(const Node& repeat) {
  return is_conditional(repeat) ? 1 : repeat.attrs.integer("trips");
}

// Whether nothing bounds the number of trips.
inline bool is_unbounded(const Node& repeat) { return repeat.attrs.integer("trips") == kWhileTrue; }

namespace ops {

// (condition, carries..., invariants...) {body} -> (condition, carries...): a `repeat` of
// kWhileTrue trips, as it is recorded. It has no gradient.
extern const Op while_loop;

}  // namespace ops
}  // namespace shardwise::ir
