#include "ir/backward.h"
#include "ir/batch.h"
#include "ir/factors.h"
#include "ir/ops/checks.h"
#include "ir/relabel.h"

namespace shardwise::ir::ops {
namespace {

constexpr auto infer_identity = infer_same<1, Domain::Any>;

Types infer_constrain(const Op& op, const Types& operands, const Attrs& attrs) {
  expect(operands.size() == 1 && attrs.get<Sharding>("sharding").shape() == operands[0].shape, op,
         operands, "one operand, of the shape that the sharding was made for");
  return operands;
}

Types infer_shard_like(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  expect(operands.size() == 2 && operands[0].shape == operands[1].shape, op, operands,
         "two tensors of one shape");
  return {operands[0]};
}

// A marker's gradient carries the same marker.
void mark_gradient(Backward& pass) {
  if (!pass.wants(0)) return;
  Vals operands = pass.operands();
  operands[0] = pass.dy();
  pass.give(0, pass.builder().emit(pass.op(), operands, pass.attrs()));
}

Vals decompose_constrain_value(Builder& builder, const Vals& operands, const Attrs& attrs) {
  return builder.emit_all(constrain, operands, attrs);
}

void pass_gradient_on(Backward& pass) { pass.give(0, pass.dy()); }

}  // namespace

const Op constrain{"constrain", kMarker, infer_constrain, aligned_factors, mark_gradient};
const Op shard_like{"shard_like", kMarker, infer_shard_like, aligned_factors, mark_gradient};
const Op stop_gradient{"stop_gradient", kMarker, infer_identity, aligned_factors};
const Op barrier{"barrier", kMarker, infer_identity, aligned_factors, pass_gradient_on};
const Op batch{"batch", kMarker, infer_identity, aligned_factors, pass_gradient_on};
const Op constrain_value{.name = "constrain_value",
                         .infer = infer_constrain,
                         .gradient = pass_gradient_on,
                         .decompose = decompose_constrain_value};

const Op narrow{"narrow", kView, infer_identity};
const Op relabel{"relabel", kView, infer_identity};
const Op exchange{"exchange", 0, infer_identity};
const Op copy{"copy", kElementwise | kNoFlops, infer_identity, aligned_factors};

}  // namespace shardwise::ir::ops
