#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "ir/attention.h"
#include "ir/experts.h"
#include "ir/lift.h"
#include "ir/products.h"

namespace shardwise::ir {
namespace {

// `leading`, and then the local dimensions `dims` as global ones. An entry of -1 stays as it is.
Ints shifted(Ints leading, const Ints& dims, int64_t depth) {
  for (int64_t dim : dims) leading.push_back(dim < 0 ? dim : dim + depth);
  return leading;
}

// `list` consists of `blocks` equal blocks. Puts `depth` copies of `filler` before each.
Ints padded_blocks(const Ints& list, int64_t blocks, int64_t depth, int64_t filler) {
  const int64_t rank = std::ssize(list) / std::max<int64_t>(blocks, 1);
  Ints padded;
  for (int64_t block = 0; block < blocks; ++block) {
    padded.insert(padded.end(), depth, filler);
    padded.insert(padded.end(), list.begin() + block * rank, list.begin() + (block + 1) * rank);
  }
  return padded;
}

// An attribute's name says how it counts dimensions.
Attrs shifted_attrs(const LocalNode& node) {
  const int64_t depth = std::popcount(node.axes);
  const int64_t blocks = &node.op == &ops::update_slice ? std::ssize(node.operands) - 1 : 1;
  Attrs attrs = node.attrs;
  for (const Attrs::Entry& entry : node.attrs.entries()) {
    const std::string_view name = entry.first;
    if (name == "axis") {
      attrs = attrs.with(name, attrs.integer(name) + depth);
    } else if (name == "axes") {
      attrs = attrs.with(name, shifted({}, attrs.ints(name), depth));
    } else if (name == "dims" || name == "permutation" || name == "table_dims" ||
               name == "index_dims") {
      attrs = attrs.with(name, shifted(sequence(depth), attrs.ints(name), depth));
    } else if (name == "shape") {
      attrs = attrs.with(name, stacked_shape(node.stacking, node.axes, attrs.ints(name)));
    } else if (name == "starts" || name == "steps") {
      attrs = attrs.with(name, padded_blocks(attrs.ints(name), blocks, depth, name == "steps"));
    }
  }
  return attrs;
}

Vals varied_operands(const LocalNode& node) {
  Vals operands;
  for (const Stacked& x : node.operands)
    operands.push_back(vary(node.stacking, x, node.axes).value);
  return operands;
}

// For an op to which leading dimensions are only more of the same.
Stack lift_aligned(const LocalNode& node) {
  return with_axes(node.builder.emit_all(node.op, varied_operands(node), shifted_attrs(node)),
                   node.axes);
}

// A table that entries share is not repeated.
Stack lift_gather(const LocalNode& node) {
  const Stacked& table = node.operands[0];
  Vals operands = varied_operands(node);
  operands[0] = table.value;
  const Ints dims = shifted(leading_dims(table.axes, node.axes), node.attrs.ints("table_dims"),
                            std::popcount(node.axes));
  return {{node.builder.emit(node.op, operands, shifted_attrs(node).with("table_dims", dims)),
           node.axes}};
}

Stack lift_dot(const LocalNode& node) {
  const auto labels = [&](const char* list, AxisSet axes) {
    return shifted(leading_dims(axes, node.axes), node.attrs.ints(list), std::popcount(node.axes));
  };
  const Attrs attrs = node.attrs.with("lhs", labels("lhs", node.operands[0].axes))
                          .with("rhs", labels("rhs", node.operands[1].axes))
                          .with("result", labels("result", node.axes));
  return {{node.builder.emit(node.op, values_of(node.operands), attrs), node.axes}};
}

// For a composite that has no form with leading dimensions.
Stack lift_decomposition(const LocalNode& node) {
  Graph local;
  Builder builder(local);
  Vals inputs;
  for (const Stacked& x : node.operands) {
    inputs.emplace_back(builder, local.add_input({x.value.dtype(), x.local_shape()}));
  }
  local.set_outputs(ids_of(node.op.decompose(builder, inputs, node.attrs)));
  return lift(node.builder, node.stacking, local, node.operands);
}

// Ops of a fixed rank take the entries as the major part of one of their dimensions.
Val folded_into(const LocalNode& node, const Stacked& x, int64_t dim) {
  return fold(node.stacking, x, spread_along(x, dim, axes_in(node.axes))).value;
}

Stacked unfolded_from(const LocalNode& node, Val y, int64_t dim) {
  return unfold(node.stacking, {y}, spread_along({y}, dim, axes_in(node.axes)));
}

// Entries lengthen the batch of a convolution if they share the weights, and else add groups.
// Groups are dimension 0 of weights, and dimension 1 of the other tensors.
Stack lift_conv(const LocalNode& node) {
  const bool gives_weights = &node.op == &ops::conv_weight_grad;
  const Stacked& second = node.operands[1];
  const bool shares_weights = !gives_weights && second.axes == 0;
  const int64_t result_dim = shares_weights || gives_weights ? 0 : 1;
  Shape shape = node.attrs.ints("shape");
  shape[result_dim] *= node.stacking.count(axes_in(node.axes));
  const Vals operands = {
      folded_into(node, node.operands[0], shares_weights ? 0 : 1),
      shares_weights ? second.value : folded_into(node, second, gives_weights ? 1 : 0)};
  const Val y = node.builder.emit(node.op, operands, node.attrs.with("shape", shape));
  return {unfolded_from(node, y, result_dim)};
}

// Dropout draws by the position in the batch, which folding would change.
Stack lift_attention(const LocalNode& node) {
  const Types types = node.builder.graph().types(ids_of(values_of(node.operands)));
  if (AttentionOperands(node.op, types).key) return lift_decomposition(node);
  Vals operands;
  for (const Stacked& x : node.operands) operands.push_back(folded_into(node, x, 0));
  Stack results;
  for (const Val& y : node.builder.emit_all(node.op, operands, node.attrs)) {
    results.push_back(unfolded_from(node, y, 0));
  }
  return results;
}

// The composite takes one weight for all rows, and adds up its gradient over all of them.
Stack lift_norm(const LocalNode& node) {
  const auto varies = [](const Stacked& x) { return x.axes != 0; };
  if (node.stacking.active || std::any_of(node.operands.begin() + 1, node.operands.end(), varies)) {
    return lift_decomposition(node);
  }
  return {{node.builder.emit(node.op, values_of(node.operands), node.attrs), node.axes}};
}

// For a rule that leaves a shared operand as it is. The gradient by that operand is a sum of
// products over all entries, so both factors must be zero in those that are not active: either
// could be NaN.
template <LiftRule Rule>
Stack sharing(const LocalNode& given) {
  const Stacking& stacking = given.stacking;
  const AxisSet masked = stacking.active ? stacking.active->axes & given.axes : 0;
  const auto is_shared = [&](const Stacked& x) { return (masked & ~x.axes) != 0; };
  if (std::ranges::none_of(given.operands, is_shared)) return Rule(given);
  LocalNode node = given;
  for (Stacked& x : node.operands) {
    if (!is_float(x.value.dtype()) || (x.axes & masked) == 0) continue;
    x = zero_inactive(stacking, vary(stacking, x, masked));
  }
  return {zero_inactive_gradient(stacking, Rule(node)[0])};
}

constexpr std::array<std::pair<const Op*, LiftRule>, 22> kRules = {{
    {&ops::update_slice, lift_aligned},
    {&ops::scatter, lift_aligned},
    {&ops::scatter_sum, lift_aligned},
    {&ops::reduce, lift_aligned},
    {&ops::cumulative, lift_aligned},
    {&ops::product, lift_aligned},
    {&ops::product_grad, lift_aligned},
    {&ops::sort, lift_aligned},
    {&ops::top_k, lift_aligned},
    {&ops::softmax, lift_aligned},
    {&ops::softmax_grad, lift_aligned},
    {&ops::cross_entropy, lift_aligned},
    {&ops::cross_entropy_grad, lift_aligned},
    {&ops::gather, sharing<lift_gather>},
    {&ops::dot, sharing<lift_dot>},
    {&ops::conv, sharing<lift_conv>},
    {&ops::conv_input_grad, sharing<lift_conv>},
    {&ops::conv_weight_grad, lift_conv},
    {&ops::attention, lift_attention},
    {&ops::attention_grad, lift_attention},
    {&ops::layer_norm, lift_norm},
    {&ops::rms_norm, lift_norm},
}};

LiftRule rule_for(const Op& op) {
  if ((op.traits & (kElementwise | kView | kMarker)) != 0) return lift_aligned;
  if (is_mixture(op)) return lift_experts;
  for (const auto& [known, rule] : kRules) {
    if (known == &op) return rule;
  }
  if (op.decompose == nullptr) fail<Error>("internal error: {} cannot be lifted.", op.name);
  return lift_decomposition;
}

// Whether the node reports an error if this operand is out of bounds.
bool is_checked_index(const LocalNode& node, size_t operand) {
  const Op* op = &node.op;
  if (op == &ops::cross_entropy || op == &ops::cross_entropy_grad) return operand == 1;
  const bool is_lookup = op == &ops::gather || op == &ops::scatter || op == &ops::scatter_sum;
  return is_lookup && operand >= (op == &ops::scatter ? 2 : 1) &&
         node.attrs.text("bounds") == "fail";
}

Stack zeros_for(const LocalNode& node) {
  Stack results;
  for (const TensorType& type : node.types) {
    const Shape shape = stacked_shape(node.stacking, node.axes, type.shape);
    results.push_back({node.builder.full({type.dtype, shape}, 0), node.axes});
  }
  return results;
}

}  // namespace

Stack lift_tensor_op(LocalNode node) {
  const Stacking& stacking = node.stacking;
  for (size_t i = 0; stacking.active && i < node.operands.size(); ++i) {
    if (!is_checked_index(node, i)) continue;
    node.operands[i] = zero_inactive(stacking, vary(stacking, node.operands[i], node.axes));
  }
  if (node.axes == 0) return lift_unchanged(node);

  // Cuts cannot follow a reshape of nothing, which would gather what an empty view is made from.
  const bool is_empty_view = node.op.has(kView) && element_count(node.types[0].shape) == 0;
  if (is_empty_view || stacking.count(axes_in(node.axes)) == 0) return zeros_for(node);

  Stack results = rule_for(node.op)(node);
  // Cheap ops follow their operands, and a constraint would keep the simplifier from them.
  if ((node.op.traits & (kView | kElementwise | kMarker)) != 0) return results;
  for (Stacked& result : results) result = pin(stacking, result);
  return results;
}

}  // namespace shardwise::ir
