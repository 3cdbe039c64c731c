#include "importers/stablehlo/ragged_dot.h"

#include <algorithm>
#include <array>

#include "importers/stablehlo/literals.h"
#include "ir/experts.h"
#include "ir/ops/checks.h"
#include "ir/region.h"
#include "lazy/handle.h"

namespace shardwise::stablehlo {
namespace {

// The dimension numbers, in the order in which a composite lists them.
enum List : uint8_t { kLhsBatch, kRhsBatch, kLhsSummed, kRhsSummed, kRagged, kGroup, kLists };
using Numbers = std::array<Ints, kLists>;

constexpr std::array<const char*, kLists> kListNames = {
    "lhs_batching_dimensions",    "rhs_batching_dimensions", "lhs_contracting_dimensions",
    "rhs_contracting_dimensions", "lhs_ragged_dimensions",   "rhs_group_dimensions"};

Shape lengths_of(const Tensor& x, const Ints& dims) {
  Shape lengths;
  for (int64_t dim : dims) lengths.push_back(x.shape()[dim]);
  return lengths;
}

// `x` with its dimensions `first`, and then all of `rest` as one.
Tensor as_rows(const Tensor& x, const Ints& first, const Ints& rest) {
  return prim::reshape(prim::transpose(x, joined(first, rest)),
                       joined(lengths_of(x, first), {element_count(lengths_of(x, rest))}));
}

// The attributes of a mixture whose experts each multiply by one of `matrices`.
ir::Attrs linear_experts(const TensorType& matrices, DType dtype) {
  ir::Graph graph;
  ir::Builder builder(graph);
  const Shape& shape = matrices.shape;
  const ir::Vals inputs = ir::new_inputs(
      builder, {{matrices.dtype, {1, shape[1]}}, {matrices.dtype, {shape[1], shape[2]}}});
  const ir::Val row = builder.emit(
      ops::dot, inputs,
      {{"lhs", Ints{0, 1}}, {"rhs", Ints{1, 2}}, {"result", Ints{0, 2}}, {"dtype", dtype}});
  return {{"body", ir::make_region(std::move(graph), {row})},
          {"params", int64_t{1}},
          {"entries", int64_t{0}}};
}

// The *tokens* are the batch dimensions of the lhs, and then those among which the ragged one is.
// There is an expert for each group and each index of the batch.
class RaggedDot {
 public:
  // `ends` are the running sums of the groups' sizes, along the last dimension.
  RaggedDot(const OpContext& ctx, Tensor lhs, Tensor rhs, const Tensor& ends, Numbers numbers)
      : ctx_(ctx), lhs_(std::move(lhs)), rhs_(std::move(rhs)), numbers_(std::move(numbers)) {
    const Ints of_lhs = joined(numbers_[kLhsBatch], numbers_[kLhsSummed]);
    const Ints of_rhs = joined(numbers_[kRhsBatch], numbers_[kRhsSummed]);
    need(ops::are_dims(of_lhs, lhs_.ndim()) &&
             ops::are_dims(joined(of_rhs, numbers_[kGroup]), rhs_.ndim()) &&
             numbers_[kLhsBatch].size() == numbers_[kRhsBatch].size() &&
             lengths_of(lhs_, of_lhs) == lengths_of(rhs_, of_rhs),
         "distinct dimensions, in pairs of equal length");
    need(numbers_[kRagged].size() == 1 && ops::are_dims(numbers_[kRagged], lhs_.ndim()) &&
             ends.ndim() > 0,
         "one ragged dimension, and sizes for its groups");
    groups_ = ends.shape().back();
    sums_groups_ = contains(numbers_[kLhsSummed], numbers_[kRagged][0]);
    need(lengths_of(rhs_, numbers_[kGroup]) == (sums_groups_ ? Shape{} : Shape{groups_}),
         "a dimension of groups in the rhs, unless the ragged dimension is summed");
    lhs_free_ = ir::other_dims(lhs_.ndim(), of_lhs);
    rhs_free_ = ir::other_dims(rhs_.ndim(), joined(of_rhs, numbers_[kGroup]));
    tokens_ = joined(numbers_[kLhsBatch], sums_groups_ ? numbers_[kLhsSummed] : lhs_free_);
    ends_ = prim::convert(ends, DType::Int64);
  }

  Tensor result() const {
    const DType dtype = ctx_.type().dtype;
    const Shape shape = joined(sums_groups_ ? Shape{groups_} : Shape{},
                               lengths_of(lhs_, joined(numbers_[kLhsBatch], lhs_free_)),
                               lengths_of(rhs_, rhs_free_));
    if (lhs_.size() == 0 || rhs_.size() == 0 || groups_ == 0) return zeros(shape, dtype);
    // As for dot_general, operands are never narrowed. A gradient has the dtype of its operands.
    const bool is_ready =
        !sums_groups_ && lhs_.dtype() == rhs_.dtype() && accumulator_of(lhs_.dtype()) == dtype;
    const DType common = is_ready ? lhs_.dtype() : result_type({dtype, lhs_.dtype(), rhs_.dtype()});
    const Tensor product =
        sums_groups_ ? outer_products(common) : products(common, is_ready ? dtype : common);
    return prim::convert(prim::reshape(product, shape), dtype);
  }

 private:
  // Each has the shape (tokens..., 1).
  struct Choices {
    Tensor experts;
    Tensor is_used;  // false for the rows after the last group

    Tensor used(const Tensor& rows) const {
      return prim::select(prim::broadcast(is_used, rows.shape()), rows, 0);
    }
    Tensor ones(DType dtype) const {
      return prim::broadcast(constant_scalar(1, dtype), experts.shape());
    }
  };

  int64_t batch() const { return element_count(lengths_of(lhs_, numbers_[kLhsBatch])); }

  // Unused rows are dealt out to all experts, so that they crowd none.
  Choices choices() const {
    const Shape tokens = lengths_of(lhs_, tokens_);
    const int64_t ragged = index_of(tokens_, numbers_[kRagged][0]);
    const Shape before(tokens.begin(), tokens.begin() + ragged);
    need(ends_->ndim() == 1 || ends_->shape() == joined(before, {groups_}),
         "sizes for each index of the dimensions before the ragged one, or for all alike");
    const Shape pairs = joined(before, {tokens[ragged], groups_});
    const Tensor ends =
        prim::broadcast(*ends_, pairs, joined(sequence(ends_->ndim() - 1), {ragged + 1}));
    const Tensor has_ended = prim::apply(ops::less_equal, ends, prim::positions(pairs, ragged));
    const Shape shape = joined(tokens, {1});
    const Tensor group = prim::broadcast(
        prim::reduce(prim::convert(has_ended, DType::Int64), {ragged + 1}, Reducer::Sum), shape,
        sequence(ragged + 1));
    const Tensor is_used = prim::apply(ops::less, group, groups_);
    Tensor expert = prim::select(
        is_used, group, prim::apply(ops::remainder, prim::positions(shape, ragged), groups_));
    for (int64_t dim = 0; dim < std::ssize(numbers_[kLhsBatch]); ++dim) {
      expert = prim::apply(ops::add, prim::apply(ops::multiply, expert, shape[dim]),
                           prim::positions(shape, dim));
    }
    return {expert, is_used};
  }

  Tensor products(DType common, DType dtype) const {
    const Choices chosen = choices();
    const Tensor rows = prim::convert(as_rows(lhs_, tokens_, numbers_[kLhsSummed]), common);
    const Ints order =
        joined(joined(numbers_[kGroup], numbers_[kRhsBatch]), numbers_[kRhsSummed], rhs_free_);
    const TensorType type{
        common,
        {groups_ * batch(), rows.shape().back(), element_count(lengths_of(rhs_, rhs_free_))}};
    const Tensor matrices =
        prim::reshape(prim::transpose(prim::convert(rhs_, common), order), type.shape);
    return chosen.used(record(ops::experts,
                              {chosen.used(rows), chosen.experts, chosen.ones(dtype), matrices},
                              linear_experts(type, dtype)));
  }

  // They are the gradient of the products by their matrices, which does not depend on those.
  Tensor outer_products(DType dtype) const {
    const Choices chosen = choices();
    const Tensor rows = prim::convert(as_rows(lhs_, tokens_, lhs_free_), dtype);
    const Tensor dy = prim::convert(
        as_rows(rhs_, joined(numbers_[kRhsBatch], numbers_[kRhsSummed]), rhs_free_), dtype);
    const TensorType type{dtype, {groups_ * batch(), rows.shape().back(), dy.shape().back()}};
    return record(ops::experts_grad,
                  {chosen.used(rows), chosen.experts, chosen.ones(dtype), like_the_weights(type),
                   chosen.used(dy)},
                  linear_experts(type, dtype).with("wanted", Ints{ir::kFirstParam}));
  }

  // Zeros, whose layout says where the experts are. The op does not name the weights whose gradient
  // it gives, so the function's first value of that shape stands for them.
  Tensor like_the_weights(const TensorType& type) const {
    Tensor nothing = prim::broadcast(constant_scalar(0, type.dtype), type.shape);
    const Shape turned = {type.shape[0], type.shape[2], type.shape[1]};
    for (const Shape& shape : {type.shape, turned}) {
      for (const std::optional<Tensor>& value : ctx_.frame) {
        if (!value || value->shape() != shape || !is_float(value->dtype())) continue;
        return shard_like(nothing,
                          shape == type.shape ? *value : prim::transpose(*value, {0, 2, 1}));
      }
    }
    return nothing;
  }

  const OpContext& ctx_;
  Tensor lhs_;
  Tensor rhs_;
  Numbers numbers_;
  std::optional<Tensor> ends_;
  int64_t groups_ = 0;
  bool sums_groups_ = false;
  Ints lhs_free_;
  Ints rhs_free_;
  Ints tokens_;
};

// If the ragged dimension is one of the batch, the sizes do not matter.
bool is_for_experts(const OpContext& ctx, const Numbers& numbers) {
  return is_float(ctx.x(0).dtype()) && is_float(ctx.x(1).dtype()) && is_float(ctx.type().dtype) &&
         among(numbers[kRagged], numbers[kLhsBatch]).empty();
}

Tensor from_sizes(const OpContext& ctx, const Numbers& numbers) {
  const Tensor& sizes = ctx.x(2);
  need(is_integer(sizes.dtype()) && sizes.ndim() > 0, "integer sizes for its groups");
  const Tensor ends =
      prim::cumulative(prim::convert(sizes, DType::Int64), sizes.ndim() - 1, Reducer::Sum);
  return RaggedDot(ctx, ctx.x(0), ctx.x(1), ends, numbers).result();
}

// ---- The form for a CPU

// A value of the running block, and the op that gave it.
class Traced {
 public:
  Traced(const OpContext& ctx, Slot slot)
      : ctx_(&ctx), slot_(slot), op_(ctx.translator.producer_of(slot)) {}

  bool is(std::string_view name, size_t operands) const {
    return op_ != nullptr && op_->name == name && op_->operands.size() == operands;
  }
  Traced operand(size_t i) const { return {*ctx_, op_->operands[i]}; }
  Fields fields() const { return {ctx_->translator.module, op_->attributes}; }
  const Tensor& value() const { return ctx_->frame[slot_].value(); }
  bool is_zero() const { return known_value(value()) == 0; }
  bool operator==(const Traced& other) const { return slot_ == other.slot_; }

  bool is_broadcast(const Ints& dims) const {
    return is("stablehlo.broadcast_in_dim", 1) &&
           fields().integers("broadcast_dimensions") == dims &&
           operand(0).value().shape() == lengths_of(value(), dims);
  }
  bool is_comparison(std::string_view direction) const {
    return is("stablehlo.compare", 2) && fields().choice("comparison_direction") == direction;
  }

 private:
  const OpContext* ctx_;
  Slot slot_;
  const Operation* op_;
};

// What `ends` is the running sum of, or null.
lazy::ValuePtr sizes_behind(const Tensor& ends) {
  const lazy::NodePtr node = lazy::contents_of(lazy::value_of(ends)).producer;
  const bool is_running_sum = node && node->op == &ops::cumulative &&
                              !node->attrs.flag("reverse") &&
                              node->attrs.get<Reducer>("reducer") == Reducer::Sum;
  return is_running_sum && is_integer(ends.dtype()) ? node->operands[0] : nullptr;
}

// Whether `starts` is a zero, and then all of `ends` but the last.
bool are_starts_of(const Traced& starts, const Traced& ends) {
  if (!starts.is("stablehlo.concatenate", 2)) return false;
  const Traced first = starts.operand(0);
  const Traced rest = starts.operand(1);
  return first.is_zero() && first.value().size() == 1 && rest.is("stablehlo.slice", 1) &&
         rest.operand(0) == ends && rest.fields().integers("start_indices") == Ints{0} &&
         rest.fields().integers("strides") == Ints{1};
}

// A copy of `rows` for each group, with zeros outside that group's range of `dim`.
struct MaskedCopies {
  Tensor rows;
  int64_t dim = 0;
  Tensor ends;
};

std::optional<MaskedCopies> masked_copies(const Traced& x) {
  if (x.is("stablehlo.convert", 1)) {
    std::optional<MaskedCopies> inner =
        x.operand(0).is("stablehlo.select", 3) ? masked_copies(x.operand(0)) : std::nullopt;
    if (inner) inner->rows = prim::convert(inner->rows, x.value().dtype());
    return inner;
  }
  if (!x.is("stablehlo.select", 3) || !x.operand(2).is_zero()) return std::nullopt;
  const Traced mask = x.operand(0);
  const Traced copies = x.operand(1);
  if (!mask.is("stablehlo.and", 2) || !copies.is_broadcast(ir::other_dims(x.value().ndim(), {0}))) {
    return std::nullopt;
  }
  const Traced from = mask.operand(0);
  const Traced until = mask.operand(1);
  if (!from.is_comparison("LE") || !until.is_comparison("LT")) return std::nullopt;
  const Traced row = from.operand(1);
  if (row != until.operand(0) || !row.is("stablehlo.iota", 0) ||
      !from.operand(0).is_broadcast({0}) || !until.operand(1).is_broadcast({0})) {
    return std::nullopt;
  }
  const Traced ends = until.operand(1).operand(0);
  const int64_t dim = row.fields().integer("iota_dimension");
  // An index of fewer bits may wrap round.
  if (dim == 0 || !sizes_behind(ends.value()) || !are_starts_of(from.operand(0).operand(0), ends) ||
      static_cast<uint64_t>(x.value().shape()[dim]) > iinfo(ends.value().dtype()).max) {
    return std::nullopt;
  }
  return MaskedCopies{copies.operand(0).value(), dim - 1, ends.value()};
}

// The same dimensions of what was copied, without that of the copies.
Ints without_copies(Ints dims) {
  std::erase(dims, 0);
  for (int64_t& dim : dims) --dim;
  return dims;
}

}  // namespace

Tensors ragged_dot(const OpContext& ctx) {
  const Fields fields = ctx.fields("ragged_dot_dimension_numbers");
  Numbers numbers;
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = fields.integers(kListNames[i]);
  if (!is_for_experts(ctx, numbers)) ctx.refuse("of integers, or with a ragged batch");
  return {from_sizes(ctx, numbers)};
}

std::optional<Tensor> composite_as_ragged_dot(const OpContext& ctx) {
  if (!ctx.has("name") || ctx.read("name").quoted() != "chlo.ragged_dot" ||
      ctx.integer("version", 0) != 1) {
    return std::nullopt;
  }
  Cursor in = ctx.fields("composite_attributes").read("ragged_dot_dimension_numbers");
  Numbers numbers;
  for (size_t i = 0; i < numbers.size(); ++i) {
    in.expect(i == 0 ? "[" : ",");
    numbers[i] = read_integers(ctx.translator.module, in.value());
  }
  return is_for_experts(ctx, numbers) ? std::optional(from_sizes(ctx, numbers)) : std::nullopt;
}

std::optional<Tensor> dot_general_as_ragged_dot(const OpContext& ctx) {
  if (ctx.x(0).ndim() < 2 || ctx.x(1).ndim() < 2 || !is_for_experts(ctx, {})) return std::nullopt;
  const std::optional<MaskedCopies> lhs = masked_copies({ctx, ctx.op.operands[0]});
  if (!lhs) return std::nullopt;
  const Fields fields = ctx.fields("dot_dimension_numbers");
  Numbers numbers;
  for (const List i : {kLhsBatch, kRhsBatch, kLhsSummed, kRhsSummed}) {
    numbers[i] = fields.dims(kListNames[i], ctx.x(i % 2).ndim());
  }
  const Ints summed = numbers[kLhsSummed];
  if (summed.size() != numbers[kRhsSummed].size()) return std::nullopt;
  numbers[kRagged] = {lhs->dim};
  numbers[kLhsSummed] = without_copies(summed);

  // Either the copies are summed with the groups of the rhs, or they meet copies of the rhs.
  if (numbers[kLhsBatch].empty() && contains(summed, 0) && !contains(summed, lhs->dim + 1)) {
    numbers[kGroup] = {numbers[kRhsSummed][index_of<int64_t>(summed, 0)]};
    std::erase(numbers[kRhsSummed], numbers[kGroup][0]);
    return RaggedDot(ctx, lhs->rows, ctx.x(1), lhs->ends, numbers).result();
  }
  const std::optional<MaskedCopies> rhs = masked_copies({ctx, ctx.op.operands[1]});
  if (!rhs || numbers[kLhsBatch] != Ints{0} || numbers[kRhsBatch] != Ints{0} ||
      !contains(summed, lhs->dim + 1) ||
      numbers[kRhsSummed][index_of(summed, lhs->dim + 1)] != rhs->dim + 1 ||
      sizes_behind(lhs->ends) != sizes_behind(rhs->ends)) {
    return std::nullopt;
  }
  numbers[kLhsBatch] = numbers[kRhsBatch] = {};
  numbers[kRhsSummed] = without_copies(numbers[kRhsSummed]);
  return RaggedDot(ctx, lhs->rows, rhs->rows, lhs->ends, numbers).result();
}

}  // namespace shardwise::stablehlo
