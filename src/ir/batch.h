#pragma once

#include <cstdint>

#include "ir/op.h"

namespace shardwise::ir {

// The count of microbatches that leaves the choice to the compiler.
constexpr int64_t kFastestCount = 0;

namespace ops {

// (x) {microbatches, memory_limit, schedule}: a marker, which says that x has the batch's rows on
// dimension 0. It carries what `jit` would be told, for a step that no `jit` surrounds. The count
// is capped at the rows that there are, a limit of 0 is none, and so is an empty schedule.
extern const Op batch;

}  // namespace ops
}  // namespace shardwise::ir
