#pragma once

#include <string>
#include <vector>

#include "ir/local_builder.h"

namespace shardwise::compiler {

// Moves ranges of one dimension between the devices of a partitioned graph. Unlike an exchange, it
// takes tensors whose parts overlap or leave gaps.
class RowMover : public ir::LocalBuilder {
 public:
  using LocalBuilder::LocalBuilder;
  using ValueId = ir::ValueId;

  const Layout& layout(ValueId x) const { return graph().layout(x); }
  const Cuts& cuts(ValueId x, size_t dim) const { return layout(x).dims[dim]; }

  // The reason that a Plan gives for the exchanges from now on.
  void explain(std::string reason) { reason_ = std::move(reason); }

  ValueId relabeled(ValueId x, const Shape& shape, const Layout& layout);
  ValueId relabeled(ValueId x, size_t dim, int64_t length, const Cuts& cuts);

  // The devices' ranges of `dim`, one after the other, as the whole dimension.
  ValueId packed(ValueId x, size_t dim);

  // `x` in a layout that differs only in dimensions which its parts tile, or of which each device
  // already holds what it needs. With `reduced` axes, the devices along them hold terms.
  ValueId moved(ValueId x, const Layout& to, AxisSet reduced = 0, Reducer reducer = Reducer::Sum);
  ValueId moved(ValueId x, size_t dim, const Cuts& to, AxisSet reduced = 0);

  // Each device keeps the first `kept[part]` of its rows, and swaps the others with the device that
  // is as far from the other end. Doing so twice gives `x` again.
  //
  //   ab | cd | ef | gh, keeping 1 each   ->   ah | cf | ed | gb
  ValueId with_tails_swapped(ValueId x, size_t dim, const Ints& kept);

  // The sum of terms whose ranges overlap, in cuts that tile `dim`. Only the overlaps travel.
  ValueId summed_into(ValueId terms, size_t dim, const Cuts& to);

  // `base`, or zeros like the pieces, with pieces of the same shape written over some of each box.
  ValueId updated(ValueId base, const ir::Values& pieces);
  ValueId assembled(const ir::Values& pieces, size_t dim, const Cuts& cuts);

  ValueId converted(ValueId x, DType dtype);
  ValueId widened(ValueId x);
  ValueId full_like(ValueId x, double value) { return full(graph().type(x), value, layout(x)); }
  ValueId apply(const ir::Op& op, const ir::Values& operands) {
    return emit(op, operands, {}, layout(operands[0]));
  }

  // A view that ends a fusion, which would otherwise hold all the terms of a running sum at once.
  ValueId stored(ValueId x);

 private:
  std::string reason_;
};

}  // namespace shardwise::compiler
