#include "backends/pjrt/module/ops.h"
#include "ir/relabel.h"

namespace shardwise::pjrt {
namespace {

namespace ops = ir::ops;

// The result's index i is the operand's starts + i * steps.
Val write_slice(const Step& step, const Ints& starts, Ints steps) {
  const Shape shape = step.result_type().shape;
  Shape span = shape;
  PerDim offsets;
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (step.graph.shape(step.node.results[0])[dim] == 1) steps[dim] = 1;
    span[dim] = (shape[dim] - 1) * steps[dim] + 1;
    offsets.push_back(
        distances(begins_of(step.to(), dim), steps[dim], starts[dim], begins_of(step.from(), dim)));
  }
  return slice(window(step.operands[0], offsets, span), Ints(shape.size()), shape, steps);
}

// Reversing a block puts its padding first.
Val write_reverse(const Step& step) {
  const Val& x = step.operands[0];
  const Ints& axes = step.node.attrs.ints("axes");
  PerDim starts(x.rank(), {0});
  for (int64_t dim : axes)
    starts[dim] = distances({x.shape()[dim]}, 1, 0, sizes_of(step.from(), dim));
  return window(reverse(x, axes), starts, x.shape());
}

Val write_update_slice(const Step& step) {
  Val base = step.operands[0];
  const Shape& whole = step.graph.shape(step.node.results[0]);
  size_t entry = 0;
  for (size_t i = 1; i < step.operands.size(); ++i) {
    const Shape& piece = step.graph.shape(step.node.operands[i]);
    PerDim starts;
    PerDim sizes;
    Ints steps;
    for (int dim = 0; dim < base.rank(); ++dim, ++entry) {
      steps.push_back(piece[dim] > 1 ? step.node.attrs.ints("steps")[entry] : 1);
      starts.push_back(distances(begins_of(step.from(i), dim), steps[dim],
                                 step.node.attrs.ints("starts")[entry], begins_of(step.to(), dim)));
      // Along a dimension that the piece fills, its padding falls on padding.
      const bool fills = piece[dim] == whole[dim] && step.from(i).dims[dim] == step.to().dims[dim];
      sizes.push_back(fills ? PerReplica{base.shape()[dim]} : sizes_of(step.from(i), dim));
    }
    base = overwrite(base, step.operands[i], starts, sizes, steps);
  }
  return base;
}

}  // namespace

Val write_view(const Step& step) {
  const ir::Node& node = step.node;
  const auto [dtype, shape] = step.result_type();
  if (node.is(ops::constant)) return scalar_of_bits(step.writer, dtype, node.attrs.integer("bits"));
  if (node.is(ops::iota)) {
    return iota(step.writer, shape, 0) + own_number(step.writer, begins_of(step.to(), 0), shape);
  }
  const Val& x = step.operands[0];
  if (node.is(ops::broadcast)) return broadcast(x, shape, node.attrs.ints("dims"));
  if (node.is(ops::transpose)) return transpose(x, node.attrs.ints("permutation"));
  if (node.is(ops::relabel)) return x;
  if (node.is(ops::reshape)) return reshape(x, shape);
  if (node.is(ops::reverse)) return write_reverse(step);
  if (node.is(ops::narrow)) return write_slice(step, Ints(x.rank(), 0), Ints(x.rank(), 1));
  if (node.is(ops::slice)) {
    return write_slice(step, node.attrs.ints("starts"), node.attrs.ints("steps"));
  }
  ensure(node.is(ops::update_slice), "an op has no StableHLO form");
  return write_update_slice(step);
}

}  // namespace shardwise::pjrt
