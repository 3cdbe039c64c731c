#include <algorithm>

#include "ir/ops.h"
#include "ir/ops/checks.h"

namespace shardwise::ir::ops {
namespace {

Types infer_repeat(const Op& op, const Types& operands, const Attrs& attrs) {
  const Graph& body = *attrs.get<Region>("body");
  Types carries = body.types(body.outputs());
  expect(attrs.integer("trips") >= 0 && body.types(body.inputs()) == operands && !carries.empty() &&
             carries.size() <= operands.size() &&
             std::equal(carries.begin(), carries.end(), operands.begin()),
         op, operands, "a body that takes its operands, and returns the like of the first ones");
  return carries;
}

}  // namespace

// It has no factors: each carry is cut in its own way, and the compiler looks into the body.
const Op repeat{"repeat", 0, infer_repeat};

}  // namespace shardwise::ir::ops
