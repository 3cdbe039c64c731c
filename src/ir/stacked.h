#pragma once

#include <bit>
#include <vector>

#include "ir/builder.h"

// The values of single devices, held in global tensors.
namespace shardwise::ir {

// What each device has, stacked along one leading dimension per mesh axis over which it varies, in
// the mesh's order. Each device holds its own entry.
//
//   On {x: 2, y: 3}, a local (5,) that varies over y is a global (3, 5), split as ("y", None).
struct Stacked {
  Val value;
  AxisSet axes = 0;

  int64_t depth() const { return std::popcount(axes); }
  Shape local_shape() const { return {value.shape().begin() + depth(), value.shape().end()}; }
};

// For each dimension, the mesh axes that cut it into equal blocks, the first being major.
using Spread = std::vector<std::vector<int>>;

// The global shape for a local one.
Shape stacked_shape(const Mesh& mesh, AxisSet axes, const Shape& local);

// The leading dimensions that stand for `some` in a value that varies over `all`.
Ints leading_dims(AxisSet some, AxisSet all);

// The layout in which each device holds its own entry of `x`, whole.
Sharding own_entries(const Mesh& mesh, const Stacked& x);

// `x`, constrained to that layout.
Stacked pin(const Mesh& mesh, const Stacked& x);

// `x`, repeated along those of `axes` over which it does not vary yet.
Stacked vary(const Mesh& mesh, const Stacked& x, AxisSet axes);

// Concatenates the entries along the axes of `spread`, and leaves each block where it is.
//
//   the global (3, 5) above, folded by {{y}}, is a (15,) that is split over y and varies no more.
Stacked fold(const Mesh& mesh, const Stacked& x, const Spread& spread);

// The inverse: cuts the local dimensions as `spread` says, and makes each block an entry.
Stacked unfold(const Mesh& mesh, const Stacked& x, const Spread& spread);

// The spread that cuts only the local dimension `dim` of `x`.
Spread spread_along(const Stacked& x, int64_t dim, const std::vector<int>& axes);

}  // namespace shardwise::ir
