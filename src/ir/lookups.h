#pragma once

#include "ir/builder.h"

namespace shardwise::ir {

// Whether a `gather` or `scatter_sum` has the attribute `part_starts`. It promises that the indices
// at position p of their dimension 1 lie in [part_starts[p], part_starts[p + 1]), or outside the
// table. Devices that divide that dimension then each need only their own part of the table.
bool has_parts(const Attrs& attrs);

// Whether a `gather` or `scatter_sum` has the attribute `in_stacks`, as those of a mixture's
// gathered tokens do. It runs where its indices lie, and its sums are so short that they keep their
// dtype.
bool is_in_stacks(const Attrs& attrs);

// The int64 `indices` as they are. Reading the result fails if one lies outside [0, length), and
// zero then stands for it.
Val checked_indices(Val indices, int64_t length);

}  // namespace shardwise::ir
