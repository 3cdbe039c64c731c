#include "base/error.h"
#include "ir/ops.h"
#include "ir/ops/checks.h"

namespace shardwise::ir::ops {
namespace {

// The type of x, which the device's stand-in follows.
TensorType shard_type(const Op& op, const Types& operands) {
  expect_count(op, operands, 2, 2);
  return operands[0];
}

TensorType joined(const Op& op, TensorType type, int64_t axis, int64_t parts) {
  expect(are_dims({axis}, type.rank()) && type.shape[axis] <= kMaxElements / parts, op, {type},
         "an axis that can grow by the number of devices");
  type.shape[axis] *= parts;
  return type;
}

TensorType divided(const Op& op, TensorType type, int64_t axis, int64_t parts) {
  expect(are_dims({axis}, type.rank()), op, {type}, "an axis that it has");
  if (type.shape[axis] % parts != 0) {
    fail<ShapeError>(
        "{}: axis {} of shape {} does not divide among {} devices. Pad it to a multiple of {}.",
        op.name, axis, to_string(type.shape), parts, parts);
  }
  type.shape[axis] /= parts;
  return type;
}

Types infer_all_reduce(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  expect_domain(op, shard_type(op, operands), Domain::Numbers);
  return {operands[0]};
}

Types infer_all_gather(const Op& op, const Types& operands, const Attrs& attrs) {
  return {joined(op, shard_type(op, operands), attrs.integer("axis"), attrs.integer("parts"))};
}

Types infer_reduce_scatter(const Op& op, const Types& operands, const Attrs& attrs) {
  return {divided(op, infer_all_reduce(op, operands, attrs)[0], attrs.integer("axis"),
                  attrs.integer("parts"))};
}

Types infer_all_to_all(const Op& op, const Types& operands, const Attrs& attrs) {
  const int64_t parts = attrs.integer("parts");
  const TensorType piece = divided(op, shard_type(op, operands), attrs.integer("split"), parts);
  return {joined(op, piece, attrs.integer("concat"), parts)};
}

Types infer_permute(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  return {shard_type(op, operands)};
}

Types infer_axis_index(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  expect_count(op, operands, 1, 1);
  return {{DType::Int32, {}}};
}

Types infer_shard_grad(const Op& op, const Types& operands, const Attrs& attrs) {
  const size_t count = attrs.get<Region>("body")->inputs().size() + 1;
  expect_count(op, operands, count, count);
  Types results;
  for (int64_t operand : attrs.ints("by")) results.push_back(operands[operand]);
  return results;
}

}  // namespace

const Op all_reduce{"all_reduce", 0, infer_all_reduce};
const Op all_gather{"all_gather", 0, infer_all_gather};
const Op reduce_scatter{"reduce_scatter", 0, infer_reduce_scatter};
const Op all_to_all{"all_to_all", 0, infer_all_to_all};
const Op collective_permute{"collective_permute", 0, infer_permute};
const Op axis_index{"axis_index", 0, infer_axis_index};
const Op shard_grad{"shard_grad", 0, infer_shard_grad};

}  // namespace shardwise::ir::ops
