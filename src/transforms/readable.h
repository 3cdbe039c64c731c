#pragma once

#include "shardwise/tensor.h"

// What a model may read while its step is traced, such as whether its mask hides anything.
namespace shardwise {

// Whether `x` has a value now: it depends on no placeholder, and on no argument of a trace.
bool has_value(const Tensor& x);

// Whether the elements of `x` are on the host or the devices, so that a read launches nothing.
bool is_stored(const Tensor& x);

// A mesh that is for planning only computes nothing. If `x` has a value and is bound to such a
// mesh, this gives the same value on no mesh, where it can be read. Any other tensor is returned.
Tensor off_planning_mesh(const Tensor& x);

// Whether `x` is known, from how it was recorded, to rise by one along its last dimension.
//
//   True of (arange(n) + start)[None], whatever the integer `start` holds.
bool counts_up(const Tensor& x);

}  // namespace shardwise
