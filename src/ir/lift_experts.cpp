#include <algorithm>

#include "ir/experts.h"
#include "ir/lift.h"
#include "ir/region.h"

namespace shardwise::ir {
namespace {

// The same body, with a row of each param in place of each shared operand.
Attrs without_shared(const Attrs& attrs) {
  return attrs.with("params", std::ssize(attrs.get<Region>("body")->inputs()) - 1);
}

}  // namespace

// Entries that share the params are only more tokens. Otherwise each has experts of its own, among
// which its tokens choose.
Stack lift_experts(const LocalNode& node) {
  const Stacking& stacking = node.stacking;
  const auto count = std::ssize(node.operands);
  const auto is_per_token = [&](int64_t i) { return has_tokens(node.op, node.attrs, i); };
  bool has_own = stacking.active.has_value();
  for (int64_t i = 0; i < count; ++i) has_own |= !is_per_token(i) && node.operands[i].axes != 0;
  for (size_t i = 0; i < node.types.size(); ++i) {
    has_own |= !is_per_token(operand_like(node.op, node.attrs, i));
  }

  const int64_t experts = node.operands[kFirstParam].local_shape()[0];
  const std::vector<int> axes = axes_in(node.axes);
  const int64_t depth = std::ssize(axes);
  Vals operands;
  for (int64_t i = 0; i < count; ++i) {
    Stacked x = node.operands[i];
    if (is_per_token(i)) {
      x = vary(stacking, x, node.axes);
    } else if (has_own) {
      x = vary(stacking, x, node.axes);
      if (!has_experts(node.attrs, i)) {
        Shape shape = x.value.shape();
        shape.insert(shape.begin() + depth, experts);
        x.value = unreduce(x.value, shape, {depth});
      }
      x = fold(stacking, x, spread_along(x, 0, axes));
    }
    operands.push_back(x.value);
  }
  if (!has_own) return with_axes(node.builder.emit_all(node.op, operands, node.attrs), node.axes);

  const Val entries = reshape(node.builder.indices({stacking.count(axes)}, 0),
                              stacked_shape(stacking, node.axes, {}));
  Val& chosen = operands[kChosen];
  chosen =
      chosen + broadcast(entries * static_cast<double>(experts), chosen.shape(), sequence(depth));
  Stack results;
  for (const Val& y : node.builder.emit_all(node.op, operands, without_shared(node.attrs))) {
    const int64_t like = operand_like(node.op, node.attrs, results.size());
    Stacked result{y, node.axes};
    if (!is_per_token(like)) {
      result = unfold(stacking, {y}, spread_along({y}, 0, axes));
      if (!has_experts(node.attrs, like)) result.value = reduce(result.value, {depth});
    }
    results.push_back(result);
  }
  return results;
}

}  // namespace shardwise::ir
