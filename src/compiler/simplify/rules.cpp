#include "compiler/simplify/rules.h"

#include <algorithm>
#include <array>

#include "compiler/simplify/counting_indices.h"
#include "ir/grouped.h"
#include "ir/lookups.h"
#include "ir/reshape_groups.h"
#include "program/program.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Result = std::optional<Vals>;

Val operand_of(Val value, size_t i = 0) { return {value.builder(), value.producer().operands[i]}; }

// The scalar that fills `value`, if one does.
std::optional<Val> filler_of(Val value) {
  if (value.producer().is(ops::broadcast)) value = operand_of(value);
  return value.rank() == 0 ? std::optional(value) : std::nullopt;
}

bool is_filled_with(Val value, double number) {
  const std::optional<Val> filler = filler_of(value);
  return filler && filler->producer().is(ops::constant) &&
         filler->producer().attrs.integer("bits") == element_bits(value.dtype(), number);
}

Shape result_shape(const Candidate& node) {
  return node.op.infer(node.op, {node.operands[0].type()}, node.attrs)[0].shape;
}

Ints permuted(const Ints& values, const Ints& permutation) {
  Ints result;
  for (int64_t dim : permutation) result.push_back(values[dim]);
  return result;
}

bool changes_nothing(const Candidate& node) {
  const Op* op = &node.op;
  if (op == &ops::stop_gradient) return true;
  if (op == &ops::constrain) {
    const Node& inner = node.operands[0].producer();
    return inner.is(ops::constrain) && inner.attrs == node.attrs;
  }
  if (op == &ops::shard_like) return node.operands[0].id() == node.operands[1].id();
  if (op == &ops::convert) return node.attrs.get<DType>("dtype") == node.operands[0].dtype();
  if (op == &ops::reduce || op == &ops::reverse) return node.attrs.ints("axes").empty();
  if (op == &ops::update_slice) return node.operands.size() == 1;
  if (op == &ops::transpose) {
    return node.attrs.ints("permutation") == sequence(node.operands[0].rank());
  }
  return op->has(kView) && node.attrs.ints("shape") == node.operands[0].shape();
}

Result drop_identity(const Candidate& node) {
  return changes_nothing(node) ? Result(Vals{node.operands[0]}) : std::nullopt;
}

Result drop_factor_of_one(const Candidate& node) {
  if (&node.op != &ops::multiply) return std::nullopt;
  for (size_t i : {0, 1}) {
    if (is_filled_with(node.operands[i], 1)) return Vals{node.operands[1 - i]};
  }
  return std::nullopt;
}

Result drop_choice_of_equals(const Candidate& node) {
  const bool is_idle = &node.op == &ops::select && node.operands[1].id() == node.operands[2].id();
  return is_idle ? Result(Vals{node.operands[1]}) : std::nullopt;
}

Result widen_halves(const Candidate& node) {
  if (!node.op.has(kAccumulates) || !is_half(node.operands[0].dtype()) ||
      is_in_stacks(node.attrs)) {
    return std::nullopt;
  }
  Vals wide = node.operands;
  for (Val& operand : wide) operand = convert(operand, accumulator_of(operand.dtype()));
  Vals results = node.builder.emit_all(node.op, wide, node.attrs);
  for (Val& result : results) result = convert(result, node.operands[0].dtype());
  return results;
}

Result widen_scattered_product(const Candidate& node) {
  if (&node.op != &ops::scatter || node.attrs.text("combiner") != "product") return std::nullopt;
  const DType dtype = node.operands[0].dtype();
  if (!is_half(dtype)) return std::nullopt;
  Vals wide = node.operands;
  for (size_t i : {0, 1}) wide[i] = convert(wide[i], accumulator_of(dtype));
  return Vals{convert(node.builder.emit(ops::scatter, wide, node.attrs), dtype)};
}

// Unlike scatter, scatter_sum can work on split updates.
Result separate_scatter_sum(const Candidate& node) {
  if (&node.op != &ops::scatter || node.attrs.text("combiner") != "sum") return std::nullopt;
  const Val table = node.operands[0];
  const DType wide = accumulator_of(table.dtype());
  Vals operands(node.operands.begin() + 1, node.operands.end());
  operands[0] = convert(operands[0], wide);
  const Val sums = node.builder.emit(ops::scatter_sum, operands,
                                     {{"shape", table.shape()},
                                      {"table_dims", node.attrs.ints("table_dims")},
                                      {"index_dims", node.attrs.ints("index_dims")},
                                      {"bounds", node.attrs.text("bounds")}});
  if (is_filled_with(table, 0)) return Vals{convert(sums, table.dtype())};
  return Vals{convert(convert(table, wide) + sums, table.dtype())};
}

Result merge_views(const Candidate& node) {
  if (!node.op.has(kView)) return std::nullopt;
  const Val x = node.operands[0];
  const Node& inner = x.producer();
  if (const auto filler = filler_of(x); filler && (x.rank() > 0 || &node.op != &ops::broadcast)) {
    return Vals{broadcast(*filler, result_shape(node), {})};
  }
  if (!inner.is(node.op)) return std::nullopt;
  if (inner.is(ops::broadcast)) {
    const Ints dims = permuted(node.attrs.ints("dims"), inner.attrs.ints("dims"));
    return Vals{broadcast(operand_of(x), node.attrs.ints("shape"), dims)};
  }
  if (inner.is(ops::transpose)) {
    const Ints order = permuted(inner.attrs.ints("permutation"), node.attrs.ints("permutation"));
    return node.builder.emit_all(node.op, {operand_of(x)}, {{"permutation", order}});
  }
  return std::nullopt;
}

// The shape half way through a reshape that both merges and splits some dimensions.
std::optional<Shape> merged_shape(const Shape& from, const Shape& to) {
  if (element_count(from) == 0) return std::nullopt;
  Shape merged = to;
  const std::vector<ReshapeGroup> groups = reshape_groups(from, to);
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    if (group->from.size() == 1 || group->to.size() == 1) continue;
    const auto first = merged.begin() + group->to.front();
    const auto last = merged.begin() + group->to.back() + 1;
    *first = element_count(Shape(first, last));
    merged.erase(first + 1, last);
  }
  return merged == to ? std::nullopt : std::optional(merged);
}

// Cuts can follow a merge, or a split, but not both at once.
Result normalize_reshape(const Candidate& node) {
  if (&node.op != &ops::reshape) return std::nullopt;
  const Val x = node.operands[0];
  const Shape& shape = node.attrs.ints("shape");
  if (x.producer().is(ops::reshape) && !merged_shape(operand_of(x).shape(), shape)) {
    return Vals{reshape(operand_of(x), shape)};
  }
  const std::optional<Shape> merged = merged_shape(x.shape(), shape);
  if (!merged) return std::nullopt;
  const Val flat = reshape(x, *merged);
  return node.builder.Builder::emit_all(ops::reshape, {flat}, node.attrs);
}

// Whether `value` repeats a long iota only a few times. A fusion computes such an iota as it goes,
// whereas what is made of it before the broadcast is stored.
bool barely_repeats_an_iota(Val value) {
  constexpr int64_t kMostRepeats = 64;
  const Val x = operand_of(value);
  return x.producer().is(ops::iota) && x.shape()[0] >= kLongIota &&
         element_count(value.shape()) / x.shape()[0] <= kMostRepeats;
}

// An elementwise op on broadcasts runs once per distinct element.
Result compute_before_broadcast(const Candidate& node) {
  if (!node.op.has(kElementwise)) return std::nullopt;
  std::optional<Val> widest;
  for (const Val& operand : node.operands) {
    if (!operand.producer().is(ops::broadcast)) return std::nullopt;
    if (!widest || filler_of(*widest)) widest = operand;
  }
  if (barely_repeats_an_iota(*widest)) return std::nullopt;
  const Shape& shape = operand_of(*widest).shape();
  for (const Val& operand : node.operands) {
    const bool is_alike = operand.producer().attrs == widest->producer().attrs &&
                          operand_of(operand).shape() == shape;
    if (!is_alike && !filler_of(operand)) return std::nullopt;
  }
  Vals small;
  for (const Val& operand : node.operands)
    small.push_back(broadcast(operand_of(operand), shape, {}));
  const Val result = node.builder.emit(node.op, small, node.attrs);
  return node.builder.emit_all(ops::broadcast, {result}, widest->producer().attrs);
}

Result fold_transposed_operand(const Candidate& node) {
  if (&node.op != &ops::dot) return std::nullopt;
  for (size_t i : {0, 1}) {
    const Node& inner = node.operands[i].producer();
    if (!inner.is(ops::transpose)) continue;
    const char* list = i == 0 ? "lhs" : "rhs";
    Ints labels = node.attrs.ints(list);
    for (size_t dim = 0; dim < labels.size(); ++dim) {
      labels[inner.attrs.ints("permutation")[dim]] = node.attrs.ints(list)[dim];
    }
    Vals operands = node.operands;
    operands[i] = operand_of(operands[i]);
    return node.builder.emit_all(ops::dot, operands, node.attrs.with(list, labels));
  }
  return std::nullopt;
}

// Only a swap of the last two dimensions is folded, since that costs a matmul nothing.
Result fold_transposed_result(const Candidate& node) {
  if (&node.op != &ops::transpose) return std::nullopt;
  const Val x = node.operands[0];
  const Node& dot = x.producer();
  const Ints& order = node.attrs.ints("permutation");
  if (!dot.is(ops::dot) || node.is_shared(x)) return std::nullopt;
  if (Ints(order.begin(), order.end() - 2) != sequence(x.rank() - 2)) return std::nullopt;
  return node.builder.emit_all(ops::dot, node.builder.wrap(dot.operands),
                               dot.attrs.with("result", permuted(dot.attrs.ints("result"), order)));
}

// The gradient by matrices that are stored transposed is computed that way round.
Result fold_transposed_outer_products(const Candidate& node) {
  if (&node.op != &ops::transpose || node.attrs.ints("permutation") != Ints{0, 2, 1}) {
    return std::nullopt;
  }
  const Node& outer = node.operands[0].producer();
  if (!outer.is(ops::grouped_outer) || node.is_shared(node.operands[0])) return std::nullopt;
  Vals operands = node.builder.wrap(outer.operands);
  std::swap(operands[0], operands[1]);
  return node.builder.emit_all(ops::grouped_outer, operands, outer.attrs);
}

// The smallest box round each piece of an update_slice.
std::vector<Box> piece_bounds(Val value) {
  const Node& node = value.producer();
  std::vector<Box> boxes(node.operands.size() - 1);
  size_t entry = 0;
  for (size_t i = 0; i < boxes.size(); ++i) {
    for (int64_t length : operand_of(value, i + 1).shape()) {
      const int64_t start = node.attrs.ints("starts")[entry];
      const int64_t step = node.attrs.ints("steps")[entry++];
      boxes[i].push_back({start, length == 0 ? start : start + (length - 1) * step + 1});
    }
  }
  return boxes;
}

// The gradient of splitting a tensor is then one concatenation, not a sum of padded pieces.
Result merge_disjoint_updates(const Candidate& node) {
  constexpr size_t kMaxPieces = 256;  // merging is quadratic
  if (&node.op != &ops::add) return std::nullopt;
  for (const Val& term : node.operands) {
    if (!term.producer().is(ops::update_slice) || !is_filled_with(operand_of(term), 0) ||
        node.is_shared(term) || term.producer().operands.size() > kMaxPieces) {
      return std::nullopt;
    }
  }
  const std::vector<Box> others = piece_bounds(node.operands[1]);
  for (const Box& box : piece_bounds(node.operands[0])) {
    const auto overlaps = [&](const Box& other) {
      return element_count(intersect(box, other)) > 0;
    };
    if (std::any_of(others.begin(), others.end(), overlaps)) return std::nullopt;
  }
  const Node& a = node.operands[0].producer();
  const Node& b = node.operands[1].producer();
  const auto joined = [&](const char* list) {
    Ints values = a.attrs.ints(list);
    values.insert(values.end(), b.attrs.ints(list).begin(), b.attrs.ints(list).end());
    return values;
  };
  Values operands = a.operands;
  operands.insert(operands.end(), b.operands.begin() + 1, b.operands.end());
  return node.builder.emit_all(ops::update_slice, node.builder.wrap(operands),
                               {{"starts", joined("starts")}, {"steps", joined("steps")}});
}

constexpr std::array kRules = {
    drop_identity,
    drop_factor_of_one,
    drop_choice_of_equals,
    widen_halves,
    widen_scattered_product,
    separate_scatter_sum,
    merge_views,
    normalize_reshape,
    compute_before_broadcast,
    fold_transposed_operand,
    fold_transposed_result,
    fold_transposed_outer_products,
    merge_disjoint_updates,
    share_counted_dimension,
};

}  // namespace

std::optional<Vals> apply_rules(const Candidate& node) {
  for (const auto rule : kRules) {
    if (Result results = rule(node)) return results;
  }
  return std::nullopt;
}

}  // namespace shardwise::compiler
