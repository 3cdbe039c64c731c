#pragma once

#include <cstdint>
#include <vector>

#include "base/shape.h"
#include "mesh/box.h"

namespace shardwise::cpu {

// One loop that walks several arrays in step.
struct Axis {
  int64_t extent = 1;
  Ints strides;  // one per array
};

// Loops inside one another, the outermost first.
using Nest = std::vector<Axis>;

// The same walk in the fewest loops.
//
//   2 x {12, 3}, 1 x {5, 5}, 3 x {4, 1}  ->  6 x {4, 1}
Nest merged(const Nest& nest);

// Removes the innermost loop and returns it. An empty nest gives a loop of one step.
Axis take_innermost(Nest& nest, size_t arrays);

int64_t step_count(const Nest& nest);

// Adds to `offsets`, one per array, where the walk stands after `step` steps.
inline void add_offsets(const Nest& nest, int64_t step, int64_t* offsets) {
  for (size_t i = nest.size(); i-- > 0;) {
    const Axis& axis = nest[i];
    const int64_t outer = i == 0 ? 0 : step / axis.extent;
    const int64_t index = step - outer * axis.extent;
    for (size_t j = 0; j < axis.strides.size(); ++j) offsets[j] += index * axis.strides[j];
    step = outer;
  }
}

// Part `part` of `box`, cut along the outermost of its first `dims` dimensions that keeps all
// `parts` about equally busy.
Box share_of(const Box& box, size_t dims, int part, int parts);

// Strides in bytes, from strides in elements.
Ints in_bytes(Ints strides, DType dtype);

// `bytes`, rounded up so that the next piece of a scratch area starts on a cache line.
constexpr int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, 64) * 64; }

}  // namespace shardwise::cpu
