#pragma once

#include "shardwise/tensor.h"

namespace shardwise {

// Users' integer indices into `axis` of `shape`, as the int64 ones that gather and scatter take.
// Negative ones count from the end. Those out of range stay out of range, to be reported as given.
Tensor wrapped_indices(const Tensor& indices, const Shape& shape, int64_t axis);

}  // namespace shardwise
