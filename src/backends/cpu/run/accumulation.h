#pragma once

#include <optional>

#include "backends/cpu/kernels/kernel.h"
#include "backends/cpu/memory/body_frame.h"

// A loop over microbatches adds each weight's gradient to a sum. For a product of little depth that
// pass over memory costs a tenth as much as the product, so the product adds to the sum itself:
//
//   dot %x %dy -> %g in the arena
//   fusion(add) %sum %g -> %next in the memory of %sum
namespace shardwise::cpu {

// The sum, if the instruction at `index` is such a dot, and only the next one reads its result.
std::optional<ir::ValueId> sum_added_to(const Program& program, size_t index);

// Whether `add` overwrites `sum` on that device.
bool adds_in_place(const BodyFrame& frame, const Instruction& add, ir::ValueId sum, int position);

}  // namespace shardwise::cpu
