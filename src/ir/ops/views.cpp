#include <algorithm>

#include "ir/backward.h"
#include "ir/factors.h"
#include "ir/ops/checks.h"
#include "ir/reshape_groups.h"

namespace shardwise::ir::ops {
namespace {

// The type that has the operand's dtype and the attribute's shape.
TensorType reshaped(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 1, 1);
  check_shape(op.name, attrs.ints("shape"));
  return {operands[0].dtype, attrs.ints("shape")};
}

Types infer_broadcast(const Op& op, const Types& operands, const Attrs& attrs) {
  const TensorType result = reshaped(op, operands, attrs);
  const Shape& shape = operands[0].shape;
  const Ints& dims = attrs.ints("dims");
  bool fits = dims.size() == shape.size() && are_dims(dims, result.rank()) &&
              std::is_sorted(dims.begin(), dims.end());
  for (size_t i = 0; fits && i < dims.size(); ++i) {
    fits = shape[i] == 1 || shape[i] == result.shape[dims[i]];
  }
  expect(fits, op, {operands[0], result}, "each length to be 1, or the new one");
  return {result};
}

FactorRule broadcast_factors(const Graph& graph, const Node& node) {
  FactorRule rule = aligned_factors(graph, node);
  const Shape& shape = graph.shape(node.operands[0]);
  Ints dims = node.attrs.ints("dims");
  for (size_t i = 0; i < dims.size(); ++i) {
    if (shape[i] != rule.factors[dims[i]].size) dims[i] = kWhole;
  }
  rule.operands = {dims_of(dims)};
  return rule;
}

void broadcast_gradient(Backward& pass) {
  const Shape& shape = pass.x().shape();
  const Ints& dims = pass.attrs().ints("dims");
  Ints kept;
  for (size_t i = 0; i < dims.size(); ++i) {
    if (shape[i] == pass.y().shape()[dims[i]]) kept.push_back(dims[i]);
  }
  pass.give(0, ir::reshape(ir::reduce(pass.dy(), other_dims(pass.y().rank(), kept)), shape));
}

Types infer_transpose(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 1, 1);
  const Ints& permutation = attrs.ints("permutation");
  expect(permutation.size() == operands[0].rank() && are_dims(permutation, operands[0].rank()), op,
         operands, "each axis once");
  TensorType result{operands[0].dtype, {}};
  for (int64_t dim : permutation) result.shape.push_back(operands[0].shape[dim]);
  return {result};
}

FactorRule transpose_factors(const Graph& graph, const Node& node) {
  FactorRule rule = aligned_factors(graph, node);
  rule.operands = {dims_of(inverse_of(node.attrs.ints("permutation")))};
  return rule;
}

void transpose_gradient(Backward& pass) {
  const Ints inverse = inverse_of(pass.attrs().ints("permutation"));
  pass.give(0, pass.builder().emit(transpose, {pass.dy()}, {{"permutation", inverse}}));
}

Types infer_reshape(const Op& op, const Types& operands, const Attrs& attrs) {
  const TensorType result = reshaped(op, operands, attrs);
  expect(element_count(result.shape) == element_count(operands[0].shape), op, {operands[0], result},
         "equal numbers of elements");
  return {result};
}

// The major dimension of what is merged or split is a factor, and the one long dimension follows it
// in blocks. A group that is both merged and split has none: simplify makes it two reshapes.
FactorRule reshape_factors(const Graph& graph, const Node& node) {
  const Shape& from = graph.shape(node.operands[0]);
  const Shape& to = graph.shape(node.results[0]);
  FactorRule rule{{}, {TensorRule(from.size())}, {TensorRule(to.size())}};
  if (element_count(from) == 0) return rule;
  for (const ReshapeGroup& group : reshape_groups(from, to)) {
    if (group.from.size() > 1 && group.to.size() > 1) continue;
    const int64_t size = std::min(from[group.from[0]], to[group.to[0]]);
    const int factor = rule.add_factor(size);
    const auto in_blocks = [&](int64_t length) {
      return DimRule{factor, {.stride = length / size, .extent = length / size}};
    };
    rule.operands[0][group.from[0]] = in_blocks(from[group.from[0]]);
    rule.results[0][group.to[0]] = in_blocks(to[group.to[0]]);
  }
  return rule;
}

void reshape_gradient(Backward& pass) { pass.give(0, ir::reshape(pass.dy(), pass.x().shape())); }

Types infer_slice(const Op& op, const Types& operands, const Attrs& attrs) {
  const TensorType result = reshaped(op, operands, attrs);
  const Ints& starts = attrs.ints("starts");
  const Ints& steps = attrs.ints("steps");
  const size_t rank = operands[0].shape.size();
  expect(starts.size() == rank && steps.size() == rank &&
             lies_inside(result.shape, starts.data(), steps.data(), operands[0].shape),
         op, {operands[0], result}, "a range inside each dimension");
  return {result};
}

FactorRule slice_factors(const Graph& graph, const Node& node) {
  FactorRule rule = aligned_factors(graph, node);
  for (size_t dim = 0; dim < rule.factors.size(); ++dim) {
    rule.operands[0][dim].window = {
        .stride = rule.factors[dim].size > 1 ? node.attrs.ints("steps")[dim] : 1,
        .offset = node.attrs.ints("starts")[dim]};
  }
  return rule;
}

void slice_gradient(Backward& pass) {
  const Attrs place{{"starts", pass.attrs().ints("starts")}, {"steps", pass.attrs().ints("steps")}};
  pass.give(0, pass.builder().emit(update_slice, {full_like(pass.x(), 0), pass.dy()}, place));
}

Types infer_reverse(const Op& op, const Types& operands, const Attrs& attrs) {
  expect(operands.size() == 1 && are_dims(attrs.ints("axes"), operands[0].rank()), op, operands,
         "distinct axes of one tensor");
  return operands;
}

FactorRule reverse_factors(const Graph& graph, const Node& node) {
  FactorRule rule = aligned_factors(graph, node);
  for (int64_t axis : node.attrs.ints("axes")) rule.operands[0][axis].window.mirrored = true;
  return rule;
}

void reverse_gradient(Backward& pass) {
  pass.give(0, pass.builder().emit(reverse, {pass.dy()}, pass.attrs()));
}

}  // namespace

const Op broadcast{"broadcast", kView | kFree, infer_broadcast, broadcast_factors,
                   broadcast_gradient};
const Op transpose{"transpose", kView, infer_transpose, transpose_factors, transpose_gradient};
const Op reshape{"reshape", kView, infer_reshape, reshape_factors, reshape_gradient};
const Op slice{"slice", kView, infer_slice, slice_factors, slice_gradient};
const Op reverse{"reverse", kView, infer_reverse, reverse_factors, reverse_gradient};

}  // namespace shardwise::ir::ops
