#include <algorithm>

#include "ir/backward.h"
#include "ir/ops.h"
#include "ir/ops/checks.h"
#include "ir/while_loop.h"

namespace shardwise::ir::ops {
namespace {

Types infer_repeat(const Op& op, const Types& operands, const Attrs& attrs) {
  const Graph& body = *attrs.get<Region>("body");
  const int64_t trips = attrs.integer("trips");
  Types carries = body.types(body.outputs());
  expect(trips >= kWhileOverflowing && body.types(body.inputs()) == operands && !carries.empty() &&
             carries.size() <= operands.size() &&
             std::equal(carries.begin(), carries.end(), operands.begin()),
         op, operands, "a body that takes its operands, and returns the like of the first ones");
  if (trips < 0) expect_type(op, operands[0], {DType::Bool, {}});
  return carries;
}

Types infer_while_loop(const Op& op, const Types& operands, const Attrs& attrs) {
  return infer_repeat(op, operands, attrs.with("trips", kWhileTrue));
}

Vals decompose_while_loop(Builder& builder, const Vals& operands, const Attrs& attrs) {
  return builder.emit_all(repeat, operands, attrs.with("trips", kWhileTrue));
}

void while_loop_gradient(Backward& pass) {
  const Source source = pass.builder().source();
  fail<Error>(
      "grad: the while loop{} has no gradient, for its number of trips is not known in advance. "
      "Give it a fixed count with scan, give it a rule with custom_vjp, or pass its inputs through "
      "stop_gradient.",
      source.is_known() ? " at " + source.to_string() : "");
}

}  // namespace

// A repeat has no factors: each carry is cut in its own way, so the compiler looks into the body.
const Op repeat{"repeat", 0, infer_repeat};
const Op while_loop{.name = "while_loop",
                    .infer = infer_while_loop,
                    .gradient = while_loop_gradient,
                    .decompose = decompose_while_loop};

}  // namespace shardwise::ir::ops
