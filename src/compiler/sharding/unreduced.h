#pragma once

#include <optional>
#include <string>

#include "ir/local_builder.h"

// Sums whose terms still lie on different devices, in a partitioned graph.
namespace shardwise::compiler {

// Each device along `axes` holds one term in `value`. The terms may be wider than the dtype that
// the sum has in the end.
struct Unreduced {
  ir::ValueId value = ir::kNoValue;
  AxisSet axes = 0;

  // These go to the exchange that combines the terms.
  Source source;
  std::string reason;
  Reducer reducer = Reducer::Sum;
};

bool tiles(const Layout& layout, const Shape& shape);

// The axes along which the node combines terms with `reducer`. Only an exchange has any.
AxisSet reduced_axes(const ir::Node& node, Reducer reducer);

// Whether the node gives its operand's elements, in another layout or in other memory.
bool only_moves(const ir::Node& node);

// Whether the node can be applied to each term of that operand: it is a move, a transpose, a
// reshape, a cast between floats, or a scaling by a constant.
bool is_linear_in(const ir::Graph& graph, const ir::Node& node, size_t operand);

// For each value of a loop's body, whether all that happens to it is that it is added to one of the
// first `carries` inputs, after linear ops. The body need not be partitioned.
std::vector<bool> accumulated_values(const ir::Graph& body, size_t carries);

// `x` in that dtype, and in the layout that it has.
ir::ValueId converted(ir::LocalBuilder& builder, ir::ValueId x, DType dtype);

// The dtype that holds every value of both. They are equal, or both are floats.
DType wider_of(DType a, DType b);

// The terms of a transpose or a reshape of their sum, if devices can make those where they are.
// `view` is a node of `graph`.
std::optional<ir::ValueId> viewed(ir::LocalBuilder& builder, ir::ValueId terms,
                                  const ir::Graph& graph, const ir::Node& view);

// Adds up the terms in `layout` and `dtype`, but not along the `kept` axes. Those are axes of the
// same mesh that `layout` does not use, and the result is one term on each device along them.
//
//   Terms along (replica, data) into <data, _>, keeping replica: a reduce-scatter in each replica.
ir::ValueId reduced(ir::LocalBuilder& builder, const Unreduced& terms, const Layout& layout,
                    DType dtype, AxisSet kept = 0);

// Terms that add up to `x`, which is whole along `axes`. The first device keeps it, and the others
// hold zeros.
ir::ValueId as_terms(ir::LocalBuilder& builder, ir::ValueId x, AxisSet axes);

}  // namespace shardwise::compiler
