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
  const int64_t inner_entries = node.attrs.integer("entries");
  bool has_own = stacking.active || inner_entries > 0;
  for (int64_t i = 0; i < count; ++i) has_own |= !is_per_token(i) && node.operands[i].axes != 0;
  for (size_t i = 0; i < node.types.size(); ++i) {
    has_own |= !is_per_token(operand_like(node.op, node.attrs, i));
  }

  Vals operands;
  if (!has_own) {
    for (int64_t i = 0; i < count; ++i) {
      const Stacked& x = node.operands[i];
      operands.push_back(is_per_token(i) ? vary(stacking, x, node.axes).value : x.value);
    }
    return with_axes(node.builder.emit_all(node.op, operands, node.attrs), node.axes);
  }

  const int64_t experts = node.operands[kFirstParam].local_shape()[0];
  const std::vector<int> axes = axes_in(node.axes);
  const int64_t depth = std::ssize(axes);
  // The entries are folded into a dimension that counts experts, or entries that there already are.
  const auto lacks_that = [&](int64_t i) {
    return is_per_token(i) ? inner_entries == 0 : !has_experts(node.attrs, i);
  };
  for (int64_t i = 0; i < count; ++i) {
    Stacked x = vary(stacking, node.operands[i], node.axes);
    if (lacks_that(i)) {
      Shape shape = x.value.shape();
      shape.insert(shape.begin() + depth, is_per_token(i) ? 1 : experts);
      x.value = is_per_token(i) ? reshape(x.value, shape) : unreduce(x.value, shape, {depth});
    }
    operands.push_back(fold(stacking, x, spread_along(x, 0, axes)).value);
  }
  const Attrs attrs = without_shared(node.attrs).with("entries", operands[kTokens].shape()[0]);
  Stack results;
  for (const Val& y : node.builder.emit_all(node.op, operands, attrs)) {
    const int64_t like = operand_like(node.op, node.attrs, results.size());
    Stacked result = unfold(stacking, {y}, spread_along({y}, 0, axes));
    if (lacks_that(like)) result.value = reduce(result.value, {depth});
    results.push_back(result);
  }
  return results;
}

}  // namespace shardwise::ir
